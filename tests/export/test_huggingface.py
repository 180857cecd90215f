"""Exports against `save_pretrained`, `from_pretrained` and `load_state_dict`."""

import errno
import json
import os
import weakref
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from shardwise.errors import ConfigError, ModelError, RankError
from shardwise.export.publishing import export_model
from shardwise.export.sources.module import from_module
from shardwise.export.writers.huggingface import write_huggingface
from shardwise.loading import open_source
from shardwise.materialize import OnDevice
from shardwise.storage.destination import Destination
from tests.materialize.support import FAMILIES, assert_identical, materialize, scrambled, tiny


def export(model, folder, fetch=None, writer=True, max_shard_bytes=None, **options):
    exported = from_module(model, fetch or model.state_dict().__getitem__, writer=writer, **options)
    write = max_shard_bytes and partial(write_huggingface, max_shard_bytes=max_shard_bytes)
    export_model(exported, folder if isinstance(folder, Destination) else Destination(folder), write, writer=writer)


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_folder_is_what_transformers_writes_and_loads(tmp_path, family):
    reference = scrambled(lambda: tiny(family))
    with torch.device("meta"):  # the model's own tensors have no values, as at stage 3
        model = tiny(family)
    export(model, tmp_path / "ours", reference.state_dict().__getitem__, max_shard_bytes=30_000)
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 1
    assert_identical(type(model).from_pretrained(tmp_path / "ours"), reference)
    reference.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(stored(tmp_path / "ours"), stored(tmp_path / "theirs"), rtol=0, atol=0)
    for path in (tmp_path / "theirs").glob("*config.json"):
        assert json.loads((tmp_path / "ours" / path.name).read_text()) == json.loads(path.read_text())


def test_the_dtype_goes_into_the_weights_and_the_config(tmp_path):
    model = scrambled(lambda: tiny("mixtral"))
    export(model, tmp_path, dtype=torch.bfloat16)
    assert {tensor.dtype for tensor in stored(tmp_path).values()} == {torch.bfloat16}
    assert model.config.dtype is None
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


def test_names_go_back_to_those_of_the_loaded_weights(tmp_path):
    tensors = {f"text_model.{name}": tensor for name, tensor in tiny("clip_text").state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    model = tiny("clip_text")
    source = open_source(model, tmp_path, 0)
    source.close()
    export(model, tmp_path / "out", transforms=source.transforms)
    assert stored(tmp_path / "out").keys() == tensors.keys()


def tied_network():
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    network[2].weight = network[0].weight
    network.register_buffer("unsaved", torch.ones(2), persistent=False)
    return network


def test_a_plain_module_comes_back_through_load_state_dict_and_through_weights(tmp_path):
    model = scrambled(tied_network)
    model.train()(torch.randn(3, 4))
    export(model, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    fresh = tied_network()
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_identical(fresh, model)
    with OnDevice(torch.float32):
        fresh = tied_network()
    assert_identical(materialize(fresh, tmp_path), model)


def fetched_names(model, folder, writer, names):
    state = model.state_dict()
    export(model, folder, lambda name: names.append(name) or state[name], writer=writer, max_shard_bytes=30_000)
    return names


def test_every_rank_fetches_the_same_names_and_only_the_writer_touches_the_disk(tmp_path):
    model = tiny("mixtral")
    assert fetched_names(model, tmp_path / "a", True, []) == fetched_names(model, tmp_path / "b", False, [])
    assert os.listdir(tmp_path) == ["a"]


def test_one_tensor_is_held_at_a_time(tmp_path):
    model, storages = tiny("mixtral"), []

    def fetch(name):
        assert all(storage() is None for storage in storages)
        tensor = model.get_parameter(name).detach().clone()
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    export(model, tmp_path, fetch)
    assert len(storages) == len(list(model.parameters()))


def test_overwriting_leaves_no_stale_file_and_keeps_the_users(tmp_path):
    for limit in 20_000, 50_000, 10**9, 60_000:
        model = scrambled(lambda: tiny("llama"))
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "tokenizer.json").write_bytes(b"mine")
        export(model, Destination(tmp_path / "out", "run"), max_shard_bytes=limit)
        export(model, fresh := tmp_path / str(limit), max_shard_bytes=limit)
        assert contents(tmp_path / "out") == contents(fresh) | {"tokenizer.json": b"mine"}


@pytest.mark.parametrize("writes_that_fit", [0, 12])
def test_a_full_disk_leaves_the_earlier_export_and_no_rank_waiting(tmp_path, monkeypatch, writes_that_fit):
    export(tiny("llama"), own := Destination(tmp_path, "run"), max_shard_bytes=30_000)
    before, model = contents(tmp_path), tiny("llama", rms_norm_eps=0.5)
    room, pwrite = iter(range(writes_that_fit)), os.pwrite

    def filling(*args):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(*args)

    monkeypatch.setattr(os, "pwrite", filling)
    names = []
    with pytest.raises(ModelError, match=f"Cannot write {tmp_path}.*No space left"):
        fetched_names(model, own, True, names)
    assert names == fetched_names(model, tmp_path, False, [])
    assert contents(tmp_path) == before


def test_a_failed_fetch_is_not_followed_by_another(tmp_path):
    names = []

    def fetch(name):
        names.append(name)
        raise RankError("rank 1 is gone")

    with pytest.raises(RankError):
        export(tied_network(), tmp_path, fetch)
    assert (names, os.listdir(tmp_path)) == (["0.weight"], [])


def test_wrong_arguments_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match=r"Cannot write .*file: Not a directory"):
        export(tied_network(), tmp_path / "file")
    with pytest.raises(ConfigError, match="floating dtype"):
        export(tied_network(), tmp_path, dtype=torch.int8)
