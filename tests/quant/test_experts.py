"""Stacked experts, packed. The oracle is transformers' own model with each expert rounded by itself."""

import copy
import json
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwise as sw
from shardwise.config.quantization import Quantization
from shardwise.formats import Format
from shardwise.kernels import Product
from shardwise.nn.quantized_weight import PackedMatrix, QuantizedWeight
from shardwise.quant.folder import MANIFEST, QuantizedFolder
from shardwise.quant.targets import find_targets, usual_targets
from tests.infer.serving import logits, recorded, serve
from tests.quant.mixtures import MIXTURES, mixture, rounded
from tests.quant.support import assert_same_values, packed_weights, relative_error
from tests.quant.test_folder import FIXTURE, write
from tests.support.adapters import adapted
from tests.support.ranks import run_ranks
from tests.support.turns import in_turns

CLOSE = 2e-3  # 8-bit weights meet activations of 16 bits; a misplaced expert gives about 1


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_packed_and_routers_stay_exact(name):
    model = mixture(name)
    reference = rounded(model, Format(8))
    engine = sw.init_inference(model, dtype="int8")
    assert all(isinstance(param, QuantizedWeight) for param in model.parameters() if param.dim() == 3)
    assert_same_values(model, reference)
    assert relative_error(logits(engine), logits(reference)) < CLOSE
    assert_same_values(copy.deepcopy(model), reference)


@pytest.mark.parametrize(
    ("name", "implementation"), [*in_turns(["mixtral", "gpt_oss"], ["grouped_mm", "eager"]), ("llama4_text", None)]
)
def test_only_the_chosen_experts_are_read(name, implementation):
    model = mixture(name, num_hidden_layers=1)
    if implementation:
        model.set_experts_implementation(implementation)
    reference, token = rounded(model, Format(8)), torch.tensor([[7]])
    sw.quantize(model, 8.5, method="rtn")
    with recorded((Product, "__call__")) as products, recorded((PackedMatrix, "floats")) as unpacked, torch.no_grad():
        assert relative_error(model(token).logits, reference(token).logits) < CLOSE
    stack = next(packed for name, packed in packed_weights(model).items() if name.endswith("experts.down_proj"))
    read = [each.weight for each, _ in products if _within(each, stack)]
    assert [each.shape for each in read] == [(64, 96)] * 2
    assert not unpacked


def _within(product, stack):
    return product.weight.codes.untyped_storage().data_ptr() == stack.codes.untyped_storage().data_ptr()


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_copies_of_the_chosen_experts_and_gradients_of_the_inputs(name):
    model = mixture(name)
    reference = rounded(model, Format(8))
    sw.quantize(model, 8.5, method="rtn")
    for implementation in ("batched_mm", "grouped_mm"):
        model.set_experts_implementation(implementation)
        inputs = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        ours, theirs = (
            torch.autograd.grad(each(inputs_embeds=inputs).logits.square().sum(), inputs)[0]
            for each in (model, reference)
        )
        assert relative_error(ours, theirs) < CLOSE


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_folder_holds_them(tmp_path, name):
    (model := mixture(name)).save_pretrained(tmp_path / "floats")
    folder = write(tmp_path / "floats", tmp_path / "packed", Quantization(3, 64, False, ()))
    manifest, reference = json.loads((folder / MANIFEST).read_text()), rounded(model, Format(3, 64, False))
    entry = manifest["matrices"][key := "model.layers.1.mlp.experts.down_proj"]
    assert (manifest["version"], entry["experts"], entry["shape"]) == (2, 5, [5 * 64, 96])
    assert_same_values(sw.init_inference(folder).module, reference)
    with QuantizedFolder(folder) as files:
        files.read_into(key, box := sw.layout.Box((1, 3, 40), (4, 20, 61)), out := torch.empty(box.shape))
    assert torch.equal(out, reference.state_dict()[key][box.slices])


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("quantized-v1/llama4", "llama4-expected"),  # by 0.1.0, with a packed router and experts in floats
        ("quantized-v2/mixtral", "expected"),
        ("quantized-v2/gpt_oss", "expected"),
    ],
)
def test_stored_mixtures_stay_readable(folder, expected):
    """The files were written once. Never write them again."""
    expected = load_file((folder := FIXTURE.parent / folder).with_name(f"{expected}.safetensors"))
    ours = sw.init_inference(folder)(expected["input_ids"]).logits
    torch.testing.assert_close(ours, expected[folder.name], rtol=0, atol=2e-3)


@pytest.mark.parametrize("experts", [4, -3, "3"])
def test_a_count_of_experts_that_cannot_be_is_refused(tmp_path, experts):
    folder = shutil.copytree(FIXTURE.with_name("quantized-v2") / "mixtral", tmp_path / "copy")
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["matrices"]["model.layers.0.mlp.experts.down_proj"]["experts"] = experts
    (folder / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(sw.ModelError, match=r"damaged in the entry|Of another shape"):
        sw.init_inference(folder)


def test_pefts_adapter_on_packed_experts():
    def tuned(base):
        torch.manual_seed(0)
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        return adapted(lambda: base, target_modules=["q_proj"], target_parameters=stacks).eval()

    engine, reference = sw.init_inference(tuned(mixture()), dtype="int8"), tuned(rounded(mixture(), Format(8)))
    with recorded((PackedMatrix, "floats")) as unpacked:
        assert relative_error(logits(engine), logits(reference)) < CLOSE
    assert not unpacked


def test_a_router_is_a_target_only_by_name():
    model = mixture("llama4_text")
    names = {each.name for each in find_targets(model)} - {each.name for each in usual_targets(model)}
    assert names == {f"model.layers.{index}.feed_forward.router.weight" for index in (0, 1)}
    sw.init_inference(model, dtype="int4", quant={"bits": {"router": 8, "experts.down_proj": 5}})
    bits = {
        name.partition("layers.0.feed_forward.")[2]: each.format.bits for name, each in packed_weights(model).items()
    }
    assert (bits["router.weight"], bits["experts.down_proj"], bits["experts.gate_up_proj"]) == (8, 5, 4)


def split_mixtures(folder):
    for name in ("mixtral", "gpt_oss", "llama4_text"):
        reference = rounded(model := mixture(name), Format(8))
        for engine in (serve(model, dtype="int8"), *([serve(folder)] if name == "gpt_oss" else [])):
            held = {len(param) for param in engine.module.parameters() if param.dim() == 3}
            assert held == {3 - dist.get_rank()}
            assert relative_error(logits(engine), logits(reference)) < CLOSE


def test_each_rank_holds_its_own_experts(tmp_path):
    mixture("gpt_oss").save_pretrained(tmp_path / "floats")
    run_ranks(2, split_mixtures, write(tmp_path / "floats", tmp_path / "packed", Quantization(8, 32, True, ())))
