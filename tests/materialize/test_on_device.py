import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from shardwise.errors import ConfigError, UsageError
from shardwise.loading import open_source
from shardwise.materialize import OnDevice
from tests.materialize.support import materialize, tiny
from tests.support.ranks import context, started

OUTSIDE, INTEGERS = torch.ones(2, 3), torch.arange(3)
FLOATING = {
    "empty": lambda: torch.empty(2, 3),
    "zeros": lambda: torch.zeros(2, 3),
    "ones": lambda: torch.ones(2, 3),
    "full": lambda: torch.full((2, 3), fill_value=0.5),
    "rand": lambda: torch.rand(2, 3),
    "randn": lambda: torch.randn(2, 3),
    "normal": lambda: torch.normal(0, 1, (2, 3)),
    "arange": lambda: torch.arange(0, 1, 0.25),
    "linspace": lambda: torch.linspace(0, 1, 5),
    "eye": lambda: torch.eye(3),
    "window": lambda: torch.hann_window(8),
    "tensor": lambda: torch.tensor([[1.0, 2]]),
    "tensor by keyword": lambda: torch.tensor(data=1.5),
    "as_tensor": lambda: torch.as_tensor([1.0]),
    "Tensor(n, m)": lambda: torch.Tensor(2, 3),
    "Tensor(list)": lambda: torch.Tensor([1, 2]),
    "empty_like": lambda: torch.empty_like(OUTSIDE),
    "zeros_like": lambda: torch.zeros_like(torch.empty(2)),
    "full_like": lambda: torch.full_like(OUTSIDE, 2),
    "randn_like": lambda: torch.randn_like(OUTSIDE),
    "new_ones": lambda: torch.empty(2).new_ones(3),
    "new_tensor": lambda: torch.empty(2).new_tensor([1, 2]),
    "Linear": lambda: nn.Linear(2, 3).weight,
}
NOT_FLOATING = {
    "arange": lambda: torch.arange(4),
    "full": lambda: torch.full((2,), 3),
    "bool": lambda: torch.tensor([True]),
    "complex": lambda: torch.tensor([1j]),
    "randint": lambda: torch.randint(5, (2,)),
    "randperm": lambda: torch.randperm(5),
    "LongTensor": lambda: torch.LongTensor(2, 3),
    "zeros_like": lambda: torch.zeros_like(INTEGERS),
}


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_floating_tensors_take_the_dtype_and_the_device(device):
    with OnDevice(torch.bfloat16, device):
        made = {name: make() for name, make in FLOATING.items()}
    found = {name: (tensor.dtype, tensor.device.type, tensor.shape) for name, tensor in made.items()}
    assert found == {name: (torch.bfloat16, device, make().shape) for name, make in FLOATING.items()}


def test_other_tensors_take_only_the_device():
    with OnDevice(torch.float16):
        made = {name: make() for name, make in NOT_FLOATING.items()}
    found = {name: (tensor.dtype, tensor.is_meta) for name, tensor in made.items()}
    assert found == {name: (make().dtype, True) for name, make in NOT_FLOATING.items()}


def test_an_explicit_dtype_or_device_wins_and_passes_to_its_likes():
    with OnDevice(torch.float16):
        exact, real = torch.ones(2, dtype=torch.float32), torch.ones(2, device="cpu")
        made = [exact, torch.zeros_like(exact), real, torch.ones_like(real), torch.tensor([1.0], device="cpu")]
        made += [torch.as_tensor([1.0], dtype=torch.float64), torch.DoubleTensor(2), torch.tensor(np.ones(2))]
    expected = [(torch.float32, "meta")] * 2 + [(torch.float16, "cpu")] * 3 + [(torch.float64, "meta")] * 3
    assert [(tensor.dtype, tensor.device.type) for tensor in made] == expected


def test_python_floats_are_not_rounded_on_the_way_to_float64():
    with OnDevice(torch.float64, "cpu"):
        tenth = torch.tensor([0.1], requires_grad=True)
    assert (tenth.item(), tenth.is_leaf, tenth.requires_grad) == (0.1, True, True)


def test_from_numpy_still_shares_its_memory():
    array = np.zeros(2, dtype=np.float32)
    with OnDevice(torch.float16):
        torch.from_numpy(array).add_(torch.ones(2))
    assert array.tolist() == [1, 1]


def test_real_layers_are_initialized_within_a_meta_block():
    layer = nn.Linear(64, 64)
    with OnDevice(torch.float16):
        nn.init.trunc_normal_(layer.weight, std=1.0, a=-1.0, b=1.0)
        assert 0.9 < layer.weight.abs().max() <= 1
        nn.init.sparse_(layer.weight, 0.5)
    assert (layer.weight == 0).sum() == 32 * 64


def placement():
    return {(tensor.dtype, tensor.device.type) for tensor in (torch.ones(1), torch.Tensor(1, 1))}


def test_blocks_nest_with_each_other_and_with_torch():
    with OnDevice(torch.float16):
        with OnDevice(torch.float64, "cpu"):
            assert placement() == {(torch.float64, "cpu")}
            with torch.device("meta"):
                assert placement() == {(torch.float64, "meta")}
        with OnDevice(torch.float64, "cpu", enabled=False):
            assert placement() == {(torch.float16, "meta")}
    with OnDevice(torch.float16, enabled=False):
        assert placement() == {(torch.float32, "cpu")}


def test_an_exception_undoes_the_block():
    with pytest.raises(RuntimeError, match="negative dimension"), OnDevice(torch.float16):
        nn.Linear(-1, 2)
    assert placement() == {(torch.float32, "cpu")}


def test_other_threads_are_left_alone():
    seen = []
    with OnDevice(torch.float16):
        thread = threading.Thread(target=lambda: seen.append(placement()))
        thread.start()
        thread.join()
    assert seen == [{(torch.float32, "cpu")}]


@pytest.mark.parametrize("arguments", [(torch.int8,), ("bf16",), (torch.float32, "gpu")])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(ConfigError, match="OnDevice needs"):
        OnDevice(*arguments)


def test_a_constructor_may_read_values_that_are_not_random():
    with OnDevice(torch.float32):
        rates = torch.linspace(0, 1, 3)
        assert [rate.item() for rate in rates] == rates.tolist() == rates.numpy().tolist() == [0, 0.5, 1]
        assert rates[rates > 0].shape == (2,)
        with pytest.raises(UsageError, match="random"):
            torch.randn(3).sum().item()


@pytest.mark.parametrize(("ours", "configs"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_the_dtype_wins_over_the_configs_and_rotary_buffers_stay_exact(ours, configs):
    reference = tiny("llama")
    config = transformers.LlamaConfig(**{**reference.config.to_dict(), "dtype": configs})
    with OnDevice(ours):
        model = transformers.AutoModelForCausalLM.from_config(config)
    materialize(model)
    assert {parameter.dtype for parameter in model.parameters()} == {ours}
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)


def test_transformers_can_still_initialize_the_model_itself():
    with OnDevice(torch.float32):
        model = tiny("llama")
    model.to_empty(device="cpu").model.norm.weight.data.fill_(7)
    model.init_weights()
    assert (model.model.norm.weight == 1).all()


def kilobytes(key):
    return int(next(line for line in Path("/proc/self/status").read_text().splitlines() if key in line).split()[1])


def build_70b(results):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=80, **sizes)
    memory, start = kilobytes("VmRSS"), time.process_time()
    with OnDevice(torch.bfloat16):
        model = transformers.AutoModelForCausalLM.from_config(config)
    open_source(model, None, 0)
    results.put((model.num_parameters(), time.process_time() - start, (kilobytes("VmHWM") - memory) / 1024))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_70b_llama_builds_in_seconds_and_in_little_memory():
    results = context.SimpleQueue()
    with started(build_70b, [(results,)]) as (process,):
        process.join()
        assert process.exitcode == 0
    parameters, processor_seconds, megabytes = results.get()
    assert parameters > 70e9
    assert processor_seconds < 10
    assert megabytes < 200
