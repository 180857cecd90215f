"""Every stage, rank count and transport gives plain PyTorch's weights, optimizer state and gradient norm."""

import functools
import itertools

import pytest
import torch

from tests.support import models
from tests.support.ranks import TRANSPORTS, run_ranks
from tests.support.training import ADAMW, SGD, Run, assert_equal, rows_of
from tests.support.turns import in_turns


def by_decay(model):
    parameters = list(model.parameters())
    return [
        {"params": [p for p in parameters if p.dim() > 1]},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0, "lr": 0.003},
    ]


def make_run(name, make_optimizer=ADAMW):
    make_model, make_batch = {"resnet": (models.ResNet, models.image_batch)}.get(name) or (
        getattr(models, name),
        models.token_batch,
    )
    options = {"accumulation": 2, "clipping": 0.5, "in_turn": name == "resnet"}
    return Run(make_model, models.batches(make_batch), make_optimizer, by_decay, **options)


NAMES = ["llama", "large_vocabulary", "gpt2", "bert", "t5", "mixtral", "resnet"]


@functools.cache
def reference(name, world):
    return make_run(name).reference(world)


def cases():
    """Each model runs at each stage on shared memory. The rest take turns, unless the run is exhaustive."""
    for (number, name), stage, world in itertools.product(enumerate(NAMES), range(4), (1, 2, 3)):
        is_due = world == 2 + (number + stage) % 2 or (world == 1 and stage == number % 4)
        yield pytest.param(name, stage, world, "shm", marks=() if is_due else pytest.mark.exhaustive)
        for turn, transport in enumerate(TRANSPORTS[1:] if world > 1 else ()):
            is_due = (number + stage + world) % 3 == turn and world == 2 and stage in (3, number % 3)
            yield pytest.param(name, stage, world, transport, marks=() if is_due else pytest.mark.exhaustive)


@pytest.mark.parametrize(("name", "stage", "world", "transport"), list(cases()))
def test_adamw(name, stage, world, transport):
    for result in run_ranks(world, make_run(name).train, stage, transport=transport):
        assert_equal(result, reference(name, world))


@pytest.mark.parametrize(("stage", "name"), list(in_turns(range(4), ["resnet", "llama"])))
def test_sgd_which_shows_a_wrong_scale_that_adam_hides(name, stage):
    make_run(name, SGD).check(3, stage)


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "RMSprop", "NAdam", "Adamax", "Adadelta", "ASGD"])
def test_other_torch_optimizers(name):
    options = {} if name == "ASGD" else {"eps": 1e-3}
    make_run("resnet", functools.partial(getattr(torch.optim, name), lr=0.01, weight_decay=0.1, **options)).check(3, 3)


def test_adam_with_an_option_that_the_fused_step_lacks():
    make_run("llama", functools.partial(ADAMW, amsgrad=True)).check(2, 2)


@pytest.mark.parametrize("world", [2, 3])
def test_the_mixtral_case_has_an_expert_that_only_some_ranks_use(world):
    run, chosen = make_run("mixtral"), []
    model = models.seeded(run.make_model)
    model.model.layers[0].mlp.gate.register_forward_hook(
        lambda _, __, out: chosen.append(set(out[2].flatten().tolist()))
    )
    for rank in range(2):
        model(**rows_of(run.batches[0], rank, world * run.accumulation))
    assert chosen[0] - chosen[1]


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_on_gpus(name, stage):
    make_run(name).check(min(2, torch.cuda.device_count()), stage, device="cuda")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_group_of_one_rank_goes_through_the_process_group(stage, device):
    make_run("llama").check(1, stage, "packed", device)
