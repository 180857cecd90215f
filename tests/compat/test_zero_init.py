"""A model built under `zero.Init` is the one that rank 0 would have built alone."""

import copy
import io
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.support.models import MLP, ResNet, batches, gpt2, image_batch, llama, seeded, token_batch, vector_batch
from tests.support.ranks import TRANSPORTS, run_ranks
from tests.support.training import Run, assert_equal, describe_engine

EVALUATE = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
Status = sw.zero.ZeroParamStatus


def built_sharded(make):
    """Only rank 0 has the reference's seed."""
    with sw.zero.Init():
        return seeded(make, seed=dist.get_rank())


def whole_bytes(model):
    with torch._C.DisableTorchFunctionSubclass():
        return sum(param.untyped_storage().nbytes() for param in model.parameters())


def assert_same_weights(model, plain):
    for (name, param), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(param.detach().cpu(), expected.detach(), rtol=0, atol=0, msg=name)


def train_sharded(run, stage):
    engine = run.engine(stage, built_sharded(run.make_model))
    return describe_engine(engine, [run.step(engine, step) for step in range(len(run.batches))])


@pytest.mark.parametrize(
    ("make", "make_batch", "world", "stage", "tensor_size", "transport"),
    [
        (llama, token_batch, 3, 3, 1, "shm"),
        (gpt2, token_batch, 2, 2, 1, "deferred"),
        (llama, token_batch, 2, 3, 2, "gloo"),
        *[(MLP, vector_batch, 2, stage, 1, transport) for stage, transport in enumerate(TRANSPORTS)],
    ],
)
def test_it_trains_as_the_plain_model_does(make, make_batch, world, stage, tensor_size, transport):
    run = Run(make, batches(make_batch, steps=2), tensor_size=tensor_size)
    for result in run_ranks(world, train_sharded, run, stage, transport=transport):
        assert_equal(result, run.reference())


@pytest.mark.gpu
def test_it_trains_on_gpus():
    run = Run(llama, batches(token_batch, steps=2))
    for result in run_ranks(min(2, torch.cuda.device_count()), train_sharded, run, 3, device="cuda"):
        assert_equal(result, run.reference())


def watch_memory():
    layers, peak = nn.ModuleList(), 0
    with sw.zero.Init():
        for _ in range(12):
            layers.append(nn.Linear(31, 31))
            peak = max(peak, whole_bytes(layers))
        layers.extend(copy.deepcopy(layers[0]) for _ in range(4))
        peak = max(peak, whole_bytes(layers))
    for param in layers.parameters():
        nn.init.normal_(param)
        peak = max(peak, whole_bytes(layers))
    state = layers.state_dict()
    assert max(peak, whole_bytes(layers)) < 2 * 32 * 31 * 4
    assert state["3.weight"].shape == layers[3].weight.ds_shape == (31, 31)
    return [(param.ds_id, param.ds_numel, param.ds_tensor.numel()) for param in layers.parameters()]


def test_no_rank_holds_more_than_its_shards_and_a_layer():
    for parts in zip(*run_ranks(3, watch_memory), strict=True):
        numbers, sizes, shards = zip(*parts, strict=True)
        assert len(set(numbers)) == 1
        assert sum(shards) == sizes[0]
        assert max(shards) <= sizes[0] / 3 + 1


def edit_at_random(seed):
    models, choice = (seeded(ResNet), built_sharded(ResNet)), random.Random(seed)
    views = ([], [])
    edits = [
        lambda p, q, held: p.data.mul_(2),
        lambda p, q, held: nn.init.uniform_(p),
        lambda p, q, held: p.data.add_(q.detach().sum()),
        lambda p, q, held: held.append(p.data.view(-1)),
        lambda p, q, held: held and held[0][:1].add_(1),  # through a view from long ago
        lambda p, q, held: held.clear(),
        lambda p, q, held: setattr(p, "data", torch.randn_like(p)),
    ]
    for step in range(60):
        edit, first, second = choice.choice(edits), choice.randrange(17), choice.randrange(17)
        for model, held in zip(models, views, strict=True):
            params = list(model.parameters())
            torch.manual_seed(step)
            edit(params[first], params[second], held)
    assert_same_weights(*reversed(models))
    sw.initialize(model=models[1], config=EVALUATE)
    assert_same_weights(*reversed(models))


@pytest.mark.parametrize("seed", range(3))
def test_any_edits_before_initialize_are_kept(seed):
    run_ranks(2, edit_at_random, seed)


def use_before_initialize():
    plain, model, batch = seeded(ResNet), built_sharded(ResNet), seeded(image_batch, 4)
    for each in (plain, model):
        each(**batch).backward()
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(param.grad, expected.grad)
    assert_same_weights(copy.deepcopy(model), plain)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), plain.state_dict())
    assert_same_weights(model.double(), plain.double())
    other = seeded(ResNet, seed=5).double()
    if dist.get_rank() == 0:  # the others help from inside `initialize`
        model.load_state_dict(other.state_dict())
    sw.initialize(model=model, config=EVALUATE)
    assert_same_weights(model, other)


def test_it_can_be_run_copied_saved_cast_and_loaded_before_initialize():
    run_ranks(2, use_before_initialize)


def gather(initialized):
    plain, model, rank = seeded(MLP), built_sharded(MLP), dist.get_rank()
    if initialized:
        sw.initialize(model=model, config=EVALUATE)
    params = list(model.parameters())[:: -1 if rank else 1]  # as from a set
    weight = model.layers[0].weight
    assert (weight.ds_status, weight.ds_numel) == (Status.NOT_AVAILABLE, 91)
    assert weight.ds_tensor.numel() < 91
    assert len({param.ds_id for param in params}) == 4
    with sw.zero.GatheredParameters(params):
        assert weight.ds_status == Status.AVAILABLE
    assert_same_weights(model, plain)
    with sw.zero.GatheredParameters(params, modifier_rank=1), sw.zero.GatheredParameters(weight):
        weight.data.fill_(rank + 2)
    assert weight.eq(3).all()
    with pytest.raises(sw.ConfigError, match="modifier_rank is 2"), sw.zero.GatheredParameters(weight, 2):
        pass


@pytest.mark.parametrize("initialized", [False, True])
def test_gathered_parameters_keep_only_the_modifiers_edits(initialized):
    run_ranks(2, gather, initialized)


def edit_without_modifier_rank():
    plain, model = seeded(MLP), built_sharded(MLP)
    weight = model.layers[0].weight
    with pytest.raises(sw.UsageError, match="modifier_rank"), sw.zero.GatheredParameters(weight):
        _view = weight.data.fill_(dist.get_rank())  # which keeps it whole
    assert_same_weights(model, plain)
    other = seeded(MLP, seed=3)
    with sw.zero.GatheredParameters(model.parameters()):
        model.load_state_dict(other.state_dict())
    assert_same_weights(model, other)


def test_before_initialize_an_edit_of_all_ranks_holds_and_any_other_is_refused():
    run_ranks(2, edit_without_modifier_rank)


def normalized():
    model = MLP()
    nn.utils.parametrizations.weight_norm(model.layers[0])
    nn.utils.parametrizations.orthogonal(model.layers[2])
    return model


def test_parametrizations_can_be_added_inside():
    run = Run(normalized, batches(vector_batch, steps=2))
    for result in run_ranks(2, train_sharded, run, 3):
        assert_equal(result, run.reference())


def with_new_head(held):
    """The head takes the dropped layer's address, unless that is `held`."""
    layers = nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Linear(13, 5))
    if held is not None:
        held.append(layers[-1])
    dead = id(layers.pop(-1))
    blanks = [object.__new__(nn.Linear) for _ in range(2000)]
    head = next((blank for blank in blanks if id(blank) == dead), blanks[0])
    head.__init__(13, 3)
    return layers.append(head)


def replace_heads():
    for seed in range(40):
        with sw.zero.Init():
            model = seeded(with_new_head, [] if dist.get_rank() else None, seed=seed)
        assert_same_weights(model, seeded(with_new_head, None, seed=seed))


def test_a_new_layer_may_get_the_id_of_a_dead_one_on_one_rank():
    run_ranks(2, replace_heads)


def use_the_arguments(folder):
    plain, model = seeded(MLP), seeded(MLP)
    sw.zero.Init(model, dtype=torch.bfloat16)
    assert whole_bytes(model) == 4 * 2
    assert_same_weights(model, plain.bfloat16())
    for enabled, expected in ((True, torch.bfloat16), (False, torch.float32), ("auto", torch.float32)):
        with sw.zero.Init(config_dict_or_path={"bf16": {"enabled": enabled}}):
            model = seeded(MLP).bfloat16()
        assert_same_weights(model, copy.deepcopy(plain).to(expected))
    with sw.zero.Init(enabled=False):
        assert type(nn.Linear(2, 2).weight) is nn.Parameter
    with pytest.raises(ZeroDivisionError), sw.zero.Init():
        nn.Linear(2, 1 // 0)
    assert type(nn.Linear(2, 2).weight) is nn.Parameter
    with pytest.raises(sw.RankError, match=r"shape \(2, 2\).*shape \(3, 2\)"), sw.zero.Init():
        nn.Linear(2, 2 + dist.get_rank())
    with pytest.raises(sw.ConfigError, match="mpu"):
        sw.zero.Init(mpu=object())
    with pytest.raises(sw.ConfigError, match="zero_quantized_weights"):
        sw.zero.Init(param_swapper=None, zero_quantized_weights=True)
    with pytest.raises(sw.ConfigError, match="absent"):
        sw.zero.Init(config_dict_or_path=folder / "absent.json")
    with sw.zero.Init():
        model = llama()
        sw.initialize(model=model, config=EVALUATE, weights=folder)
    assert_same_weights(model, seeded(llama, seed=7))
    tokens = seeded(token_batch, 1)["input_ids"]
    served = sw.init_inference(built_sharded(llama), dtype=torch.float32, tensor_parallel={"tp_size": 2})
    torch.testing.assert_close(served(input_ids=tokens).logits[:], seeded(llama)(tokens).logits)


def test_arguments_mistakes_weights_and_inference(tmp_path):
    seeded(llama, seed=7).save_pretrained(tmp_path)
    run_ranks(2, use_the_arguments, tmp_path)
