"""Initialization on meta against a normal build."""

import copy
import math
import pickle
import weakref

import accelerate
import numpy as np
import pytest
import torch
from torch import nn

from shardwise.errors import ModelError, UsageError
from shardwise.layout import Cut, Part
from shardwise.loading import open_source
from shardwise.materialize import OnDevice
from tests.materialize.support import FAMILIES, assert_identical, materialize, tensors_of, tiny
from tests.support.layouts import layout_of


class Computed(nn.Module):
    """Nothing here is left to the seed, so every value must equal a normal build's."""

    def __init__(self):
        super().__init__()
        self.eye, self.edited, self.dirac = nn.Linear(5, 7, bias=False), nn.Linear(5, 7), nn.Conv1d(4, 4, 3, bias=False)
        nn.init.eye_(self.eye.weight)
        nn.init.dirac_(self.dirac.weight, groups=2)
        self.edited.weight.data.fill_(2).mul_(3)
        before = self.edited.weight.detach().clone()
        with torch.no_grad():
            self.edited.weight[1] = 5
            self.edited.weight[[0, 2], 1:3] = -1
            self.edited.weight.t()[4].add_(torch.arange(7))
            self.edited.weight[self.edited.weight < 0] = -2
        self.edited.bias.data = torch.from_numpy(np.arange(7, dtype=np.float32))
        self.before = nn.Parameter(before)
        self.legacy = nn.Parameter(torch.Tensor([1, 2, 3]))
        self.scalar = nn.Parameter(torch.tensor(math.log(2)))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.halves = nn.Parameter(torch.empty(4, 2))
        nn.init.ones_(self.halves[:2])
        nn.init.zeros_(self.halves[2:])
        angles = torch.arange(9)[:, None] * torch.exp(torch.arange(0, 6, 2) * -0.3)
        table = torch.zeros(9, 6)
        table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
        self.register_buffer("table", table.unsqueeze(0).transpose(0, 1))
        self.register_buffer("phases", torch.polar(torch.ones_like(angles), angles).conj(), persistent=False)
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril_())
        self.register_buffer("where", self.mask.nonzero())
        self.register_buffer("largest", angles.max(dim=1).indices)
        self.register_buffer("mixed", torch.from_numpy(np.ones(3, dtype=np.float32)) * angles.new_tensor([1, 2, 3]))
        generator = torch.Generator().manual_seed(5)
        self.register_buffer("first_draw", torch.randn(4, 4, generator=generator))
        self.second_draw = nn.Parameter(nn.init.trunc_normal_(torch.empty(4, 4), generator=generator))
        self.third_draw = nn.Parameter(torch.empty(3).uniform_(generator=generator))
        self.norm = nn.BatchNorm1d(3)
        self.norm.register_buffer("shared", self.mask)
        self.plain, self.listed = angles[2], [{"key": torch.full((2,), 3.0)}]


class Drawn(nn.Module):
    def __init__(self):
        super().__init__()
        for name, fill in {
            "xavier": nn.init.xavier_uniform_,
            "kaiming": lambda weight: nn.init.kaiming_normal_(weight, mode="fan_out"),
            "truncated": lambda weight: nn.init.trunc_normal_(weight, mean=1.0, std=2.0, a=-1.0, b=2.0),
            "orthogonal": lambda weight: nn.init.orthogonal_(weight, gain=2),
            "sparse": lambda weight: nn.init.sparse_(weight, 0.25),
            "scaled": lambda weight: weight.data.normal_(3, 1).div_(10),
            "normalized": lambda weight: weight.data.div_(weight.data.norm(dim=1, keepdim=True)),
        }.items():
            self.add_module(name, nn.Linear(96, 64))
            fill(self.get_submodule(name).weight)
        self.product = nn.Parameter(torch.randn(64, 96) * 0.3 + 1)
        self.legacy = nn.Parameter(torch.Tensor(64, 96).uniform_(2, 3))
        self.embedding = nn.Embedding(64, 96, padding_idx=1)
        self.lstm = nn.LSTM(32, 32)
        self.attention = nn.MultiheadAttention(64, 4)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 32, 3))


def on_meta(build, dtype=torch.float32):
    with OnDevice(dtype):
        return build()


def normal_build(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


def assert_same_distributions(model, reference):
    found, expected = tensors_of(model), tensors_of(reference)
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        ours, theirs = (tensor.detach().flatten().double().sort().values for tensor in (found[name], wanted))
        assert (ours == 0).sum() == (theirs == 0).sum(), name
        if not isinstance(wanted, nn.Parameter) or theirs[0] == theirs[-1]:
            assert torch.equal(found[name], wanted), name
            continue
        # Kolmogorov and Smirnov's test: equal distributions exceed this bound once in a million.
        both = torch.cat([ours, theirs])
        distance = (torch.searchsorted(ours, both) - torch.searchsorted(theirs, both)).abs().max() / len(ours)
        assert distance < math.sqrt(math.log(2e6) / len(ours)), name


def test_computed_values_equal_a_normal_build():
    model, reference = materialize(on_meta(Computed), ranks=3), Computed()
    assert_identical(model, reference)
    torch.testing.assert_close((model.plain, model.listed), (reference.plain, reference.listed), rtol=0, atol=0)
    assert model.norm.shared is model.mask


def test_random_values_have_a_normal_builds_statistics():
    model = materialize(on_meta(Drawn))
    assert_same_distributions(model, normal_build(Drawn))
    torch.testing.assert_close(model.orthogonal.weight @ model.orthogonal.weight.T, 4 * torch.eye(64))
    assert model.lstm(torch.ones(2, 1, 32))[0].isfinite().all()


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models_have_a_normal_builds_statistics(family):
    model, reference = materialize(on_meta(lambda: tiny(family)), ranks=2), normal_build(lambda: tiny(family))
    assert_same_distributions(model, reference)
    assert len(list(model.parameters())) == len(list(reference.parameters()))
    with torch.device("meta"):
        unrecorded = tiny(family)
    assert_identical(materialize(unrecorded), model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_depend_on_the_seed_and_not_on_the_rank_count(dtype):
    if dtype == torch.bfloat16 and torch.__version__ < "2.13":
        pytest.skip("here orthogonal_ fails in 16 bits, as it does in a normal build")
    one, three, other = (materialize(on_meta(Drawn, dtype), seed=s, ranks=r) for s, r in [(1, 1), (1, 3), (2, 1)])
    assert_identical(one, three)
    assert not torch.equal(one.product, other.product)


def test_values_do_not_depend_on_the_thread_count():
    def build():
        return nn.ParameterList([nn.init.orthogonal_(torch.empty(300, 300)), torch.randn(500, 500).sum()])

    models, threads = [], torch.get_num_threads()
    try:
        for count in 1, 2:
            torch.set_num_threads(count)
            models.append(materialize(on_meta(build)))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert_identical(*models)


def test_shards_and_layers_do_not_repeat_each_other():
    model = materialize(on_meta(lambda: nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))), ranks=2)
    halves = torch.cat([layer.weight for layer in model]).view(4, -1)
    assert len(halves.unique(dim=0)) == 4


def test_tensor_parallel_pieces_are_boxes_of_the_same_tensor():
    source = open_source(on_meta(lambda: nn.Linear(12, 7)), None, 0)
    whole = materialize(on_meta(lambda: nn.Linear(12, 7))).weight.double()
    layout = layout_of((7, 12), data_size=2, tensor_size=2, cut=Cut(1, (Part(8, unit=2), Part(4))))
    for rank in range(layout.mesh.ranks):
        shard = torch.empty(layout.shard_shape(rank), dtype=torch.float64)
        source.fill("weight", layout.pieces(rank), shard)
        for piece in layout.pieces(rank):
            assert torch.equal(shard[piece.local.slices], whole[piece.logical.slices])


def test_the_global_random_state_is_left_alone():
    state = torch.get_rng_state()
    materialize(on_meta(Drawn))
    assert torch.equal(torch.get_rng_state(), state)


def test_copies_are_equal_as_in_a_normal_build_until_they_are_edited():
    def build():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 3)
        nn.init.normal_(encoder.layers[2].linear1.weight)
        return encoder

    first, second, third = materialize(on_meta(build)).layers
    assert_identical(first, second)
    assert torch.equal(first.linear2.weight, third.linear2.weight)
    assert first.linear1.weight.std() < 0.2 < 0.8 < third.linear1.weight.std()


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = tiny("llama", initializer_range=0.5), nn.Linear(32, 32)
        self.body.model.layers[0].mlp.up_proj.weight.data.mul_(10)
        nn.init.zeros_(self.body.model.layers[1].mlp.down_proj.weight)
        self.body.model.layers[1].self_attn.q_proj = nn.Linear(32, 32)


def test_edits_come_after_the_initialization_of_a_nested_transformers_model():
    assert_same_distributions(materialize(on_meta(Wrapper)), normal_build(Wrapper))


def test_edits_after_the_block_are_kept():
    def edited(model):
        model = copy.deepcopy(model)
        model.eye.weight.data.mul_(3)
        model.table.neg_()
        nn.init.constant_(model.halves[1], 4)
        nn.init.dirac_(model.dirac.weight)
        model.extra = nn.Parameter(model.before.detach() + 1)
        model.eye.weight.tag = "kept"
        return model.double()

    model = materialize(edited(on_meta(Computed)))
    assert_identical(model, edited(Computed()))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert {type(buffer) for buffer in model.buffers()} == {torch.Tensor}
    assert model.eye.weight.tag == "kept"


def test_a_vocabulary_can_be_resized_in_a_later_block_but_not_outside_one():
    def grown(model):
        model.resize_token_embeddings(80, mean_resizing=False)
        return model

    with pytest.raises(ModelError, match=r"values of model\.embed_tokens\.weight are unknown"):
        open_source(grown(on_meta(lambda: tiny("llama"))), None, 0)
    model = on_meta(lambda: tiny("llama"))
    model = materialize(on_meta(lambda: grown(model)))
    assert_same_distributions(model, normal_build(lambda: grown(tiny("llama"))))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_real_tensors_are_left_to_the_engine():
    model = nn.Sequential(on_meta(lambda: nn.Linear(3, 3)), nn.BatchNorm1d(3))
    source = open_source(model, None, 0)
    assert [name for name in model.state_dict() if source.provides(name)] == ["0.weight", "0.bias"]
    with pytest.raises(UsageError, match=r"1\.weight"):
        source.fill("1.weight", [], torch.empty(0))


def test_a_model_on_meta_leaves_nothing_behind():
    constant = torch.ones(3)
    model = on_meta(lambda: nn.ParameterList([constant.to("meta")]))
    storage = weakref.ref(model[0].untyped_storage())
    materialize(model)
    assert storage() is None


def test_unrecorded_tensors_are_refused_by_name():
    with torch.device("meta"):
        model = Wrapper()
    with pytest.raises(ModelError, match=r"values of head\.weight, head\.bias are unknown.*OnDevice"):
        open_source(model, None, 0)
    with pytest.raises(ModelError, match="values of weight, bias are unknown"):
        open_source(pickle.loads(pickle.dumps(on_meta(lambda: nn.Linear(2, 2)))), None, 0)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("model.layers.0.self_attn.o_proj.weight", nn.init.zeros_),
        ("model.norm.weight", lambda weight: weight.detach().mul_(2)),
        ("model.embed_tokens.weight", lambda weight: weight.detach()[3].zero_()),
        ("model.rotary_emb.inv_freq", lambda frequencies: frequencies.div_(4)),
    ],
)
def test_an_edit_that_was_not_recorded_is_refused_by_name(name, edit):
    with torch.device("meta"):
        model = tiny("llama")
    edit(tensors_of(model)[name])
    with pytest.raises(ModelError, match=rf"^{name} changed.*OnDevice"):
        open_source(model, None, 0)


def test_a_model_from_accelerates_empty_weights_is_not_taken_for_edited(caplog):
    with accelerate.init_empty_weights():
        model = tiny("llama", tie_word_embeddings=False, pad_token_id=0)
    assert_identical(materialize(model), materialize(on_meta(lambda: type(model)(model.config))))
    assert "OnDevice" in caplog.text


class Adapter(nn.Sequential):
    pass


def test_transformers_init_is_not_applied_to_layers_that_were_added_later():
    recorded = on_meta(lambda: tiny("llama"))
    recorded.model.added = nn.Linear(2, 2, bias=False).to("meta")
    with torch.device("meta"):
        unrecorded = tiny("llama")
        unrecorded.model.added = Adapter(nn.Linear(2, 2, bias=False))
    for model in recorded, unrecorded:
        with pytest.raises(ModelError, match=r"values of model\.added(\.0)?\.weight are unknown"):
            open_source(model, None, 0)


def test_recording_goes_on_after_a_refusal():
    model = on_meta(lambda: nn.ParameterList([torch.empty(2)]))
    with pytest.raises(ModelError, match="allocates 0 without"):
        open_source(model, None, 0)
    model[0].data.fill_(3)
    assert materialize(model)[0].tolist() == [3, 3]


def test_parameters_over_one_memory_and_sparse_tensors_are_refused_by_name():
    model = on_meta(lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2)))
    model[1].weight = nn.Parameter(model[0].weight.detach().t())
    with pytest.raises(ModelError, match=r"0\.weight and 1\.weight are two parameters over the same memory"):
        open_source(model, None, 0)
    with OnDevice(torch.float32):
        model = nn.Module()
        model.register_buffer("edges", torch.eye(3).to_sparse())
    with pytest.raises(ModelError, match="Create edges with device='cpu'"):
        open_source(model, None, 0)


def test_uninitialized_parameters_are_refused_by_name():
    def build():
        half = torch.empty(4)
        half[:2] = 1
        return nn.ParameterDict({"a": torch.Tensor(2, 2), "b": half, "c": torch.empty(2) * 2, "d": torch.ones(2)})

    with pytest.raises(ModelError, match="allocates a, b, c without"):
        open_source(on_meta(build), None, 0)


def test_lazy_layers_are_refused_by_name():
    with pytest.raises(ModelError, match=r"0\.weight, 0\.bias are not known yet"):
        open_source(on_meta(lambda: nn.Sequential(nn.LazyLinear(3))), None, 0)
