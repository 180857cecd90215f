"""Format version 1 stays readable. The fixture was written once by `write_fixture`, and is never written again."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

import shardwise as sw
from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.native.rewrite import write_checkpoint
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.layout import Cut, Part
from tests.checkpoint.simulated import save_simulated
from tests.checkpoint.support import state_of
from tests.support.layouts import layout_of
from tests.support.ranks import run_ranks
from tests.support.training import assert_equal, assert_identical

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"
CLIENT_STATE = {"best": (math.inf, 3), 7: b"\x00\xff", "weights": torch.arange(20.0)}
KEYS = Part(4, 2, 2, shared=True)
CUTS = {
    Key("weight", "qkv"): layout_of((16, 2), 2, True, 3, Cut(0, (Part(8, 2, 2), KEYS, KEYS))),
    Key("weight", "down"): layout_of((3, 7), 2, True, 3, Cut(1, (Part(7),))),
    Key("weight", "words"): layout_of((5, 2), 2, True, 3, Cut(0, (Part(5),), pad_to=4)),
    Key("buffer", "table"): layout_of((3,), 2, False, 3),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, ids):
        return nn.functional.cross_entropy(self.head(self.norm(self.embed(ids))) * self.temperature, (ids + 1) % 5)


def start(stage):
    config = {"train_batch_size": 6, "zero_optimization": {"stage": stage}}
    return sw.initialize(
        model=Model(),
        optimizer=partial(torch.optim.AdamW, lr=0.1, eps=1e-3),
        lr_scheduler=partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[1, 3]),
        training_data=[index % 5 for index in range(24)],
        config=config,
    )[0]


def step(engine):
    engine.backward(engine(next(iter(engine.training_dataloader))))
    engine.step()


def flat_state(engine):
    state = state_of(engine)
    return {**state["weights"], **state["state"], **state["buffers"], "counters": state["counters"]}


def numbered(layout):
    return torch.arange(math.prod(layout.shape), dtype=torch.float32).view(layout.shape)


def write_fixture(folder):
    """On two ranks."""
    torch.manual_seed(0)
    engine = start(3)
    for _ in range(2):
        step(engine)
    engine.save_checkpoint(folder, client_state=CLIENT_STATE)
    expected = {f"saved {name}": value for name, value in flat_state(engine).items()} | {"draw": torch.rand(())}
    step(engine)
    expected |= {f"next {name}": value for name, value in flat_state(engine).items()}
    if engine.global_rank == 0:
        safetensors.torch.save_file(expected, folder / "expected.safetensors")
        save_simulated(folder / "tensor-parallel", {key: numbered(layout) for key, layout in CUTS.items()}, CUTS)


def expected(prefix):
    values = safetensors.torch.load_file(FIXTURE / "expected.safetensors")
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def resume(folder):
    engine = start(2)
    _, client_state = engine.load_checkpoint(folder)
    loaded, draw = flat_state(engine), torch.rand(())
    step(engine)
    return client_state, loaded, draw, flat_state(engine)


@pytest.mark.parametrize("rewritten", [False, True])
def test_version_1_resumes(rewritten, tmp_path):
    if rewritten:
        with open_checkpoint(FIXTURE) as source:
            write_checkpoint(source, tmp_path, "copy")
    (client_state, loaded, draw, stepped), _ = run_ranks(2, resume, tmp_path if rewritten else FIXTURE)
    assert repr(client_state) == repr(CLIENT_STATE)
    assert_identical([loaded, draw], [expected("saved "), expected("draw")[""]])
    assert_equal(stepped, expected("next "))  # another processor may round otherwise


def test_version_1_loads_on_another_mesh():
    assert_identical(resume(FIXTURE)[1], expected("saved "))
    with open_checkpoint(FIXTURE / "tensor-parallel") as checkpoint:
        checkpoint.verify()
        assert_identical(
            {key: checkpoint.read(key) for key in CUTS}, {key: numbered(each) for key, each in CUTS.items()}
        )


def check_as_specified(folder):
    """docs/formats/checkpoint.md, with no code of ours."""
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert xxh3_64_hexdigest(text[31:]) == manifest["checksum"]
    chunk = manifest["chunk_bytes"]
    for file in manifest["files"]:
        content = (folder / file["name"]).read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        spans = {name: entry.get("data_offsets") for name, entry in json.loads(content[8:end]).items()}
        del spans["__metadata__"]
        sums = content[end:][slice(*spans.pop("checksums"))]
        assert (len(content), xxh3_64_hexdigest(content[:end] + sums)) == (file["size"], file["digest"])
        tensors = [content[end + start : end + stop] for start, stop in sorted(spans.values())]
        chunks = [data[at : at + chunk] for data in tensors for at in range(0, len(data), chunk)]
        assert list(map(xxh3_64_intdigest, chunks)) == np.frombuffer(sums, "<u8").tolist()


def documented_reader():
    page = (Path(__file__).parents[2] / "docs" / "formats/checkpoint.md").read_text(encoding="utf-8")
    namespace = {}
    exec(page.partition("```python\n")[2].partition("```")[0], namespace)
    return namespace["read_tensors"]


def test_the_specification_is_enough_to_read_what_we_write(tmp_path):
    run_ranks(2, write_fixture, tmp_path)
    for root in (FIXTURE, tmp_path):
        for folder in (root / "global_step2", root / "tensor-parallel" / "tag"):
            check_as_specified(folder)
            with open_checkpoint(folder) as checkpoint:
                ours = {
                    "/".join(filter(None, (k.kind, k.state, k.name))): checkpoint.read(k) for k in checkpoint.tensors
                }
            assert_identical(documented_reader()(folder), ours)
