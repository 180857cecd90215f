"""`shardwise train` with everything on disk, stopped and resumed, against an unbroken run in memory."""

import json
from dataclasses import replace

import pytest

from shardwise.recipes.finetune.settings import Saving
from shardwise.recipes.lora import LoraFlags
from tests.recipes.finetune.test_resume import make_request, run, with_flags
from tests.train.offload.support import zero_block
from tests.train.offload.test_results import exhaustive

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RUNS = {
    "tensor-parallel": (2, {"tp": 2, "precision": "bf16"}),
    "qlora": (2, {"lora": LoraFlags(3, base_bits=4)}),
    "merged lora": (2, {"lora": LoraFlags(3, merge=True), "precision": "fp16"}),
    "tensor-parallel and sharded": (4, {"tp": 2}),
}


def exported(out):
    (path,) = out.glob("model/*.safetensors")
    return path.read_bytes()


@pytest.mark.parametrize("name", ["tensor-parallel", *map(exhaustive, list(RUNS)[1:])])
def test_losses_and_model_are_the_same(name, tmp_path):
    ranks, flags = RUNS[name]
    plain = replace(make_request(tmp_path, **flags, recompute="selective"), steps=4, saving=Saving(every=1))
    config = tmp_path / "disk.json"
    config.write_text(json.dumps({"zero_optimization": zero_block(3, "disk", tmp_path / "scratch")}))
    on_disk = replace(with_flags(plain, config=config), out=tmp_path / "offloaded")
    run(on_disk, ranks, stop_at=2)
    assert run(on_disk, ranks)["losses"] == run(plain, ranks)["losses"]
    assert exported(on_disk.out) == exported(plain.out)
    assert not list((tmp_path / "scratch").iterdir())
