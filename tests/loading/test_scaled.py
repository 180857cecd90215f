"""MXFP4 and block-FP8 folders, built as their publishers lay them out. transformers' dequantization is the oracle."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.formats import Format
from shardwise.layout import Box
from shardwise.loading import find_model
from shardwise.loading.stored import open_stored
from shardwise.storage import scaled
from tests.quant.mixtures import mixture, rounded
from tests.quant.support import assert_same_values

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [16, 32]}


def publish(folder, model, settings, change):
    """`change` gives what replaces a tensor of the files, or None."""
    torch.manual_seed(0)
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor) or {name: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def as_mxfp4(name, tensor):
    if name.endswith("_proj"):
        groups = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks, scales = torch.randint(256, (*groups, 16)), torch.randint(119, 124, groups)
        return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}


def as_fp8(name, tensor, exponents=False):
    if ".layers." in name and tensor.dim() == 2 and ".gate." not in name:
        grid = -(-len(tensor) // 16), -(-tensor.shape[1] // 32)
        scales = torch.randint(119, 124, grid).byte() if exponents else (torch.rand(grid) + 0.5) / 100
        return {name: (100 * tensor).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def by_transformers(folder):
    is_fp8 = '"fp8"' in (folder / "config.json").read_text()
    config = (transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config)(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    publish(root / "mxfp4", mixture("gpt_oss"), {"quant_method": "mxfp4"}, as_mxfp4)
    publish(root / "fp8", mixture("qwen3_moe"), FP8, as_fp8)
    publish(root / "ue8m0", mixture("qwen3_moe"), FP8 | {"scale_fmt": "ue8m0"}, lambda *pair: as_fp8(*pair, True))
    return root


@pytest.mark.parametrize("kind", ["mxfp4", "fp8", "ue8m0"])
def test_the_values_are_those_of_transformers(folders, kind):
    expected = by_transformers(folders / kind)
    assert_same_values(sw.init_inference(folders / kind, dtype=torch.float32).module, expected)
    assert_same_values(sw.init_inference(folders / kind, dtype="int4").module, rounded(expected, Format(4)))


@pytest.mark.parametrize("kind", ["mxfp4", "fp8"])
def test_any_box_can_be_read(folders, kind, monkeypatch):
    with open_stored(find_model(folders / kind)) as files:
        wholes = {name: files.read(name) for name in files.specs if "experts" in name and "bias" not in name}
        monkeypatch.setattr(scaled, "_AT_ONCE", 100)
        for name, whole in wholes.items():
            box = Box((1, 7, 5)[-whole.dim() :], (4, 29, 31)[-whole.dim() :])
            files.read_into(name, box, out := torch.empty(box.shape, dtype=whole.dtype))
            assert torch.equal(out, whole[box.slices])


def test_the_last_blocks_may_be_short(tmp_path):
    """As in DeepSeek-V3, whose 576 rows have five blocks of 128. transformers dequantizes only whole ones."""
    publish(tmp_path, mixture("mixtral", intermediate_size=40), FP8, as_fp8)
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.2.w2.weight"
    scales = stored[f"{name}_scale_inv"].repeat_interleave(16, 0).repeat_interleave(32, 1)[:, :40]
    ours = sw.init_inference(tmp_path).module.model.layers[1].mlp.experts.down_proj[2]
    assert torch.equal(ours, stored[name].float() * scales)


def test_a_fine_tune_is_saved_in_floats(folders, tmp_path):
    with sw.OnDevice(torch.float32):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folders / "fp8"))
    sw.initialize(model=model, config={"train_batch_size": 1}, weights=folders / "fp8")[0].export(tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert_same_values(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), by_transformers(folders / "fp8")
    )


@pytest.mark.parametrize(
    ("name", "settings", "change", "spoil", "message"),
    [
        ("qwen3_moe", FP8, as_fp8, lambda scales: None, "in FP8, and no .*_scale_inv"),
        ("qwen3_moe", FP8, as_fp8, lambda scales: torch.ones(3, 7), "that fits it"),
        ("mixtral", FP8, lambda name, tensor: None, None, "no tensor is stored so"),
        ("gpt_oss", {"quant_method": "mxfp4"}, as_mxfp4, lambda scales: scales[1:], "without MXFP4's shape"),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, name, settings, change, spoil, message):
    def spoiled(*pair):
        made = {key: spoil(each) if "_scale" in key else each for key, each in (change(*pair) or {}).items()}
        return {key: each for key, each in made.items() if each is not None}

    with pytest.raises(sw.ModelError, match=message):
        sw.init_inference(publish(tmp_path, mixture(name), settings, spoiled))
