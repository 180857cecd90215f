"""DeepSpeed's checkpoint JSON with files of whole tensors."""

import argparse
import json
import os

import pytest
import torch
from safetensors.torch import save_file

from shardwise.errors import ConfigError, ModelError
from shardwise.loading import build_model, open_weights
from tests.loading.support import load, on_meta
from tests.materialize.support import assert_identical, scrambled, tiny
from tests.storage.test_tensor_files import MakesAFolder

NAMES = ["a.pt", "b.bin", "c.safetensors"]
LIST = {"type": "ds_model", "version": 1.0, "checkpoints": NAMES}


def write_files(folder, tensors):
    folder.mkdir(exist_ok=True)
    first, second, third = (dict(list(tensors.items())[start::3]) for start in range(3))
    extras = {"args": argparse.Namespace(lr=0.1), "hook": MakesAFolder(folder / "ran"), "rng": torch.get_rng_state()}
    torch.save({"module": first, **extras}, folder / "a.pt")
    torch.save(second, folder / "b.bin", _use_new_zipfile_serialization=False)
    save_file({name: tensor.clone() for name, tensor in third.items()}, folder / "c.safetensors")


def write_list(folder, **changes):
    (folder / "list.json").write_text(json.dumps(LIST | changes, indent=1), encoding="utf-8-sig", newline="\r\n")
    return folder / "list.json"


@pytest.fixture(scope="module")
def reference():
    return scrambled(lambda: tiny("llama"))


@pytest.fixture
def folder(tmp_path, reference):
    write_files(tmp_path / "files", reference.state_dict())
    return tmp_path / "files"


def test_files_of_every_format_load_by_cuts_and_run_no_code(folder, reference):
    assert_identical(load(on_meta(tiny, "llama"), write_list(folder), ranks=3, exact_reads=True), reference)
    assert not (folder / "ran").exists()
    with pytest.raises(ModelError, match="does not say what the model is"):
        build_model(folder / "list.json", None)


def test_names_may_lack_the_models_prefix(tmp_path):
    reference = scrambled(lambda: tiny("gpt2"))
    write_files(tmp_path, reference.transformer.state_dict())
    assert_identical(load(on_meta(tiny, "gpt2"), write_list(tmp_path, type="BLOOM"), ranks=2), reference)


def test_the_ways_in_which_users_of_deepspeed_name_their_files(folder, reference, monkeypatch):
    parent, absolute = folder.parent, [str(folder / name) for name in NAMES]
    (parent / "lists").mkdir()
    os.symlink(folder, parent / "link")
    monkeypatch.chdir(parent)
    for make, base_dir in [
        (lambda: LIST | {"checkpoints": [folder / name for name in NAMES]}, None),
        (lambda: LIST | {"base_dir": "files"}, ""),
        (lambda: LIST | {"base_dir": "/where/it/once/was"}, folder),
        (lambda: write_list(parent, base_dir="files"), None),
        (lambda: write_list(folder, base_dir="files"), None),
        (lambda: write_list(folder, base_dir=str(folder)), None),
        (lambda: write_list(folder, checkpoints=[f"files/{name}" for name in NAMES]), None),
        (lambda: write_list(parent / "link", checkpoints=absolute), None),
        (lambda: write_list(parent / "lists", checkpoints=absolute), folder),
        (lambda: write_list(parent / "lists"), "files"),
    ]:
        assert_identical(load(tiny("llama"), make(), base_dir=base_dir), reference)


def test_a_json_file_cannot_reach_outside_its_folder(folder):
    inner = folder / "inner"
    inner.mkdir()
    outside = [{"checkpoints": ["../a.pt"]}, {"checkpoints": [str(folder / "a.pt")]}, {"base_dir": ".."}]
    for changes in (*outside, {"base_dir": str(folder)}):
        with pytest.raises(ConfigError, match=r"a\.pt, which is outside .*base_dir="):
            open_weights(tiny("llama"), write_list(inner, **changes))
    with pytest.raises(ConfigError, match="outside"):
        open_weights(tiny("llama"), write_list(inner, **outside[0]), base_dir=inner)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "llama"}, "\"type\" 'llama'"),
        ({"checkpoints": "a.pt"}, "a list of file names"),
        ({"checkpoints": []}, "a list of file names"),
        ({"checkpoints": [*NAMES, "d.pt"]}, r"d\.pt, which is not a file"),
        ({"checkpoints": [*NAMES, "./a.pt"]}, r"a\.pt twice"),
        ({"checkpoints": [*NAMES, "list.json"]}, r"list\.json is damaged"),
        ({"checkpoints": NAMES[:2]}, r"Missing from the weights: model\.layers\.0"),
        ({"checkpoints": {"tp": NAMES, "non_tp": []}}, "save_mp_checkpoint_path"),
        ({"parallelization": "tp"}, "save_mp_checkpoint_path"),
        ({"parallelization": "dp"}, "'dp'"),
        ({"base_dir": 3}, "name of a folder"),
    ],
)
def test_a_wrong_list_is_refused(folder, reference, changes, message):
    with pytest.raises((ConfigError, ModelError), match=message):
        open_weights(reference, write_list(folder, **changes))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"extra.weight": torch.ones(2)}, r"Not in the model: extra\.weight"),
        ({"model.norm.weight": torch.ones(32)}, r"model\.norm\.weight is in both"),
        ({"model": {"a": torch.ones(1)}, "module": {"a": torch.ones(1)}}, 'both "module" and "model"'),
        (argparse.Namespace(), "not a state_dict"),
        ({"step": 3}, "no dense tensors"),
    ],
)
def test_a_wrong_file_is_refused(folder, reference, content, message):
    torch.save(content, folder / "d.pt")
    with pytest.raises(ModelError, match=message):
        open_weights(reference, write_list(folder, checkpoints=[*NAMES, "d.pt"]))


def test_a_misspelled_key_is_reported(folder):
    with pytest.warns(UserWarning, match="'basedir'"):
        open_weights(tiny("llama"), write_list(folder, basedir="x"))
