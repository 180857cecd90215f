import errno
import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
import transformers
import xxhash
from safetensors.torch import load_file

import shardwise as sw
from shardwise.config.quantization import Quantization
from shardwise.export.output import QuantizedOutput
from shardwise.export.sources.packed import from_weights
from shardwise.formats import unpack
from shardwise.loading import build_model, open_weights
from shardwise.models import Companions
from shardwise.quant.folder import MANIFEST, WEIGHTS
from shardwise.quant.targets import choose_formats, find_targets
from shardwise.storage.publishing import staged
from tests.infer.serving import logits, serve
from tests.quant.support import assert_computes_like, assert_same_values, dequantized, packed_weights, wide
from tests.support.adapters import adapted
from tests.support.ranks import run_ranks
from tests.support.turns import extra

FIXTURE = Path(__file__).parents[1] / "fixtures" / "quantized-v1"
MIXED = Quantization(5, 64, False, (("k_proj", 8), ("c_fc", 7), ("down_proj", None)))


def write(source, folder, asked=MIXED, overwrite=False):
    model = build_model(source, None)
    targets = find_targets(model)
    by_name = tuple(pair for pair in asked.by_name if any(target.matches(pair[0]) for target in targets))
    formats = choose_formats(targets, Quantization(asked.bits, asked.group_size, asked.symmetric, by_name))
    with closing(open_weights(model, source)) as weights:
        QuantizedOutput(folder, overwrite=overwrite).of(model, weights).write(
            from_weights(model, weights, formats), Companions("tiny")
        )
    return folder


def rounded(name="llama"):
    return dequantized(wide(name), 5, 64, False, dict(MIXED.by_name))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    for name in ("llama", "gpt2", "gpt_neox"):
        wide(name).save_pretrained(root / f"{name}-floats")
        write(root / f"{name}-floats", root / name)
    return root


@pytest.fixture
def folder(folders, tmp_path):
    return Path(shutil.copytree(folders / "llama", tmp_path / "llama"))


def mapped_ranges(path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines if line.endswith(str(path))]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox"])
def test_a_folder_is_mapped_and_gives_the_same_model(folders, name):
    engine, reference = sw.init_inference(folders / name), rounded(name)
    assert_same_values(engine.module, reference)
    assert_computes_like(engine, reference)
    assert not any(
        file.path == str(folders / name / WEIGHTS) and file.mode != "r" for file in psutil.Process().open_files()
    )
    if psutil.LINUX:
        ranges, packed = mapped_ranges(folders / name / WEIGHTS), packed_weights(engine.module).values()
        assert all(any(each.codes.data_ptr() in span for span in ranges) for each in packed)


def split_folders(folders):
    for name in ("llama", "gpt2"):
        for source, settings in (name, {}), (f"{name}-floats", {"dtype": "int6"}):
            reference = dequantized(wide(name), 6) if settings else rounded(name)
            assert_computes_like(serve(folders / source, **settings), reference)


@pytest.mark.parametrize("world", [extra(2), 3])
def test_at_any_tensor_parallel_size(folders, world):
    run_ranks(world, split_folders, folders)


def test_as_the_checkpoint_of_a_built_model(folder):
    model, reference = adapted(wide), adapted(rounded)
    reference.load_state_dict({k: v for k, v in model.state_dict().items() if "lora_" in k}, strict=False)
    assert_computes_like(sw.init_inference(model, checkpoint=folder), reference.eval())
    for other in wide(intermediate_size=149), wide(num_hidden_layers=3), wide(tie_word_embeddings=False):
        with pytest.raises(sw.ModelError, match="do not match"):
            sw.init_inference(other, checkpoint=folder)


def test_it_is_not_rounded_twice(folders, tmp_path):
    folder = write(folders / "gpt2-floats", tmp_path, Quantization(4))
    assert torch.equal(logits(sw.init_inference(folder, dtype="int4")), logits(sw.init_inference(folder)))
    with pytest.raises(sw.ConfigError, match="quantized already"):
        sw.init_inference(folder, dtype=torch.int8)


def test_transformers_fails_loudly_and_training_starts_from_the_rounded_values(folder):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    engine = sw.initialize(model=wide(), config={"train_batch_size": 1}, weights=folder)[0]
    assert_same_values(engine.module, rounded())


def edit_json(name, change):
    def damage(folder):
        change(content := json.loads((folder / name).read_text()))
        (folder / name).write_text(json.dumps(content))

    return damage


def edit_entry(**changes):
    return edit_json(
        MANIFEST, lambda content: content["matrices"]["model.layers.0.self_attn.q_proj.weight"].update(changes)
    )


def flip_a_bit(folder):
    content = bytearray((folder / WEIGHTS).read_bytes())
    content[-100] ^= 1
    (folder / WEIGHTS).write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "is damaged"),
        (lambda folder: os.truncate(folder / WEIGHTS, 30_000), "truncated"),
        (lambda folder: os.truncate(folder / MANIFEST, 300), "not valid JSON"),
        (lambda folder: (folder / WEIGHTS).unlink(), "Cannot open"),
        (lambda folder: (folder / MANIFEST).unlink(), "incomplete"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").touch(), "holds both"),
        (edit_json(MANIFEST, lambda content: content.update(version=3, matrices=0)), "Upgrade shardwise"),
        (edit_json(MANIFEST, lambda content: content.pop("format")), "lacks"),
        (edit_json(MANIFEST, lambda content: content["matrices"].popitem()), "do not match"),
        (edit_json("config.json", lambda content: content.update(intermediate_size=149)), "do not match"),
        (edit_entry(bits=4), "does not hold"),
        (edit_entry(bits=9), "damaged in the entry"),
        (edit_entry(shape=[72]), "damaged in the entry"),
        (edit_entry(transposed=True), "another kind of layer"),
    ],
)
def test_a_damaged_folder_gets_a_clear_error(folder, damage, message):
    damage(folder)
    with pytest.raises(sw.ModelError, match=message):
        sw.init_inference(folder)


def test_a_manifest_from_windows(folder):
    text = (folder / MANIFEST).read_text().replace("\n", "\r\n")
    (folder / MANIFEST).write_bytes(f"\ufeff{text}\r\n".encode())
    assert_same_values(sw.init_inference(folder).module, rounded())


def test_a_failed_write_loses_nothing(folders, folder, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(os, "pwrite", full)
    for out in folder, tmp_path / "new":
        with pytest.raises(sw.ModelError, match="No space left"):
            write(folders / "gpt2-floats", out, overwrite=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert not (tmp_path / "new").exists()


def test_only_a_quantized_model_is_replaced_and_its_engines_go_on(folders, folder):
    engine = sw.init_inference(folder)
    with pytest.raises(sw.ConfigError, match="holds other files"):
        write(folders / "gpt2-floats", folders / "gpt2-floats")
    with staged(folder), pytest.raises(sw.ConfigError, match="Another command"):
        write(folders / "gpt2-floats", folder, overwrite=True)
    assert_same_values(
        sw.init_inference(write(folders / "gpt2-floats", folder, overwrite=True)).module, rounded("gpt2")
    )
    assert_same_values(engine.module, rounded())


def read_as_documented(folder):
    manifest, tensors = json.loads((folder / MANIFEST).read_text()), load_file(folder / WEIGHTS)
    assert xxhash.xxh3_64_hexdigest((folder / WEIGHTS).read_bytes()) == manifest["xxh3_64"]
    for name, entry in manifest["matrices"].items():
        groups = torch.arange(entry["shape"][1]) // entry["group_size"]
        codes = unpack(tensors.pop(f"{name}.codes"), entry["bits"], entry["shape"][1]).float()
        zeros = 2 ** (entry["bits"] - 1) if entry["symmetric"] else tensors.pop(f"{name}.zeros")[:, groups]
        values = tensors.pop(f"{name}.scales")[:, groups].float() * (codes - zeros)
        tensors[name] = values.T if entry["transposed"] else values
    return tensors


def test_the_documented_reader(folders):
    torch.testing.assert_close(
        read_as_documented(folders / "gpt2"), dict(rounded("gpt2").named_parameters()), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_format_version_1_stays_readable(name):
    """The files were written once. Never write them again."""
    expected = load_file(FIXTURE / "expected.safetensors")
    ours = sw.init_inference(FIXTURE / name)(expected["input_ids"]).logits
    torch.testing.assert_close(ours, expected[name], rtol=0, atol=2e-3)
