"""An out-of-memory error points to `shardwise plan`, and stays what it was."""

import signal

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.launch.failure import JobFailed
from tests.support.ranks import run_ranks


def exhaust_host(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def exhaust_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def train(fault, phase):
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"train_micro_batch_size_per_gpu": 1}
    engine = sw.initialize(model=model, optimizer=fault if phase == "initialize" else optimizer, config=config)[0]
    hooks = {"forward": model.register_forward_hook, "backward": model.weight.register_hook}
    hooks.get(phase, optimizer.register_step_post_hook)(fault)
    engine.backward(engine(torch.ones(3, device=engine.device)).sum())
    engine.step()


@pytest.mark.parametrize("phase", ["initialize", "forward", "backward", "step"])
@pytest.mark.parametrize(("fault", "kind"), [(exhaust_host, RuntimeError), (exhaust_gpu, torch.OutOfMemoryError)])
def test_the_error_keeps_its_type_and_gains_the_advice(fault, kind, phase):
    with pytest.raises(kind, match=r"(?s)(can't allocate|out of) memory.*shardwise plan") as caught:
        train(fault, phase)
    assert len(caught.value.args) == 1
    assert JobFailed.from_error(caught.value).message.count("shardwise plan") == 1


def test_other_errors_get_no_advice():
    with pytest.raises(RuntimeError) as caught:
        train(lambda *_: torch.ones(2) @ torch.ones(3), "forward")
    assert "shardwise plan" not in str(caught.value)


def step_with_one_rank_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(exhaust_gpu if torch.distributed.get_rank() else lambda *_: None, "step")
    return isinstance(caught.value, sw.ShardwiseError), str(caught.value)


def test_a_failure_in_a_collective_call_is_of_both_kinds_on_all_ranks():
    for is_ours, message in run_ranks(2, step_with_one_rank_out_of_memory):
        assert is_ours
        assert message.startswith("On rank 1")
        assert "shardwise plan" in message


def test_a_killed_rank_points_to_the_plan():
    assert "shardwise plan" in JobFailed.from_exit(1, -signal.SIGKILL).message
    assert "shardwise plan" not in JobFailed.from_exit(1, -signal.SIGSEGV).message
