"""Exporting and converting in one process, held against plain transformers and plain `torch.load`."""

import ctypes
import errno
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.errors import CheckpointError, ConfigError, ModelError
from shardwise.recipes import checkpoint as offline
from tests.architectures.shrinking import tiny_model
from tests.checkpoint.deepspeed.synthetic import (
    MODEL_FILE,
    TAG,
    Net,
    Trained,
    batch,
    contents,
    editing,
    flip_a_bit_of,
    two_groups,
)
from tests.checkpoint.deepspeed.test_resuming import FIXTURES, REAL, check_resumes, needs_fixtures
from tests.support.models import bert, gpt2, llama, loss_of, mixtral, seeded
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical, describe_engine, rows_of


def pythia():
    sizes = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 19, "num_hidden_layers": 1}
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(num_attention_heads=2, **sizes))


def train_and_save(make_model, folder, steps=2, **options):
    model = seeded(make_model)
    config = {"train_batch_size": 6, "zero_optimization": {"stage": 3}}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 10}}
    engine = sw.initialize(model=model, optimizer=two_groups(model), config=config)[0]
    for step in range(steps):
        engine.backward(loss_of(engine(**rows_of(batch(step), engine.global_rank, engine.world_size))))
        engine.step()
    engine.save_checkpoint(folder, client_state={"epoch": 7}, **options)
    return describe_engine(engine)


def save_ours(make_model, folder, **options):
    return run_ranks(2, train_and_save, make_model, folder, **options)[0]


def assert_loads_as(folder, cls, weights):
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_identical({name: param.detach() for name, param in model.named_parameters()}, weights)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("make_model", [llama, mixtral, pythia, gpt2, bert])
@pytest.mark.parametrize("source", ["ours", "deepspeed"])
def test_an_export_is_what_transformers_would_save(source, make_model, tmp_path):
    plain = seeded(make_model)
    if source == "ours":
        weights = save_ours(make_model, tmp_path / "run")["weights"]
    else:
        trained = Trained(make_model)
        plain.config.save_pretrained(trained.zero3(tmp_path / "run", 3))  # so it names no architecture
        weights = {name: trained.value(name) for name in trained.params}
    offline.export(tmp_path / "run", tmp_path / "out", torch.bfloat16)
    assert_loads_as(tmp_path / "out", type(plain), {name: weight.bfloat16() for name, weight in weights.items()})
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [type(plain).__name__]
    plain.save_pretrained(tmp_path / "plain")
    assert (
        load_file(tmp_path / "out/model.safetensors").keys() == load_file(tmp_path / "plain/model.safetensors").keys()
    )


def test_a_run_under_an_older_transformers_is_exported(tmp_path):
    model = seeded(mixtral)
    model.save_pretrained(tmp_path / "plain")
    trained = Trained()
    trained.stage0(tmp_path / "run")
    with editing(tmp_path / "run" / TAG / MODEL_FILE) as states:  # a tensor for each expert, as in the files
        states |= {"module": load_file(tmp_path / "plain/model.safetensors"), "optimizer": None}
    offline.export(tmp_path / "run", tmp_path / "out", config=tmp_path / "plain")
    assert_loads_as(tmp_path / "out", type(model), {name: param.detach() for name, param in model.named_parameters()})


@needs_fixtures
@pytest.mark.parametrize("name", REAL)
def test_real_checkpoints_convert_and_then_export(name, tmp_path):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    offline.convert(FIXTURES / name, tmp_path / "ours")
    with open_checkpoint(tmp_path / "ours") as ours:
        assert_identical({f"{key.state or key.kind}/{key.name}": ours.read(key) for key in ours.tensors}, expected)
    offline.export(tmp_path / "ours", tmp_path / "out")
    weights = {key.removeprefix("weight/"): value for key, value in expected.items() if key.startswith("weight/")}
    assert_loads_as(tmp_path / "out", transformers.AutoModelForCausalLM, weights)


def test_the_files_beside_the_config_come_along(tmp_path):
    trained = Trained(llama)
    trained.model.config.save_pretrained(trained.zero2(tmp_path / "run", 2))
    (tmp_path / "run/tokenizer.json").write_text("{}")
    (tmp_path / "run/generation_config.json").write_text('{"top_k": 3}')
    offline.export(tmp_path / "run" / TAG, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == [
        *("config.json", "generation_config.json", "model.safetensors", "tokenizer.json")
    ]
    assert json.loads((tmp_path / "out/generation_config.json").read_text()) == {"top_k": 3}


@pytest.mark.parametrize("config", [{"train_batch_size": 6}, {"model_type": "ours", "auto_map": {"AutoConfig": "a.B"}}])
def test_any_other_model_keeps_its_names(config, tmp_path):
    trained = Trained()
    (trained.zero3(tmp_path / "run", 2) / "config.json").write_text(json.dumps(config))
    offline.export(tmp_path / "run", tmp_path / "out", "float16")
    expected = {name: v if name in ("shift", "seen") else v.half() for name, v in trained.model.state_dict().items()}
    assert_identical(load_file(tmp_path / "out/model.safetensors"), expected)
    assert (tmp_path / "out/config.json").exists() == ("model_type" in config)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"vocab_size": 70}, CheckpointError, "model.embed_tokens.weight is [67, 32] there and [70, 32] here"),
        ({"num_hidden_layers": 1}, CheckpointError, "Only in the checkpoint: model.layers.1"),
        ({"num_hidden_layers": 3}, CheckpointError, "Only in the model: model.layers.2"),
        ({"hidden_size": "wide"}, ModelError, "Cannot build the model"),
        ({"model_type": None}, ModelError, 'has no "model_type"'),
    ],
)
def test_the_config_of_another_model_is_refused(change, error, words, tmp_path):
    trained = Trained(llama)
    (tmp_path / "other.json").write_text(json.dumps(trained.model.config.to_dict() | change))
    for command in (offline.export, offline.convert):
        with pytest.raises(error, match=re.escape(words)):
            command(trained.zero2(tmp_path / "run", 1), tmp_path / "out", config=tmp_path / "other.json")
    assert not (tmp_path / "out").exists()


def test_an_adapters_checkpoint_is_no_model(tmp_path):
    save_ours(Net, tmp_path / "run", exclude_frozen_parameters=True)
    with pytest.raises(CheckpointError, match="without 2 frozen"):
        offline.export(tmp_path / "run", tmp_path / "out")


def test_a_converted_run_goes_on_as_in_pytorch(tmp_path):
    trained = Trained(entries={"epoch": 7})
    offline.convert(trained.zero3(tmp_path / "theirs", 2), tmp_path / "ours")
    shutil.rmtree(tmp_path / "theirs")
    check_resumes(trained, tmp_path / "ours", 2)


def test_the_universal_format_is_as_described(tmp_path):
    state = save_ours(Net, tmp_path / "run")
    root = Path(offline.convert(tmp_path / "run", tmp_path / "out")["out"])
    assert root == tmp_path / "out" / (tmp_path / "out/latest_universal").read_text()
    expected = {f"{name}/fp32": weight for name, weight in state["weights"].items()}
    expected |= {"/".join(reversed(key.split(" of "))): value for key, value in state["state"].items()}
    files = {f"{path.parent.name}/{path.stem}": torch.load(path) for path in root.glob("zero/*/*.pt")}
    assert_identical({key: value if key.endswith("step") else value["param"] for key, value in files.items()}, expected)
    optimizer = torch.load(root / "zero/optimizer_state.pt")
    assert [group["weight_decay"] for group in optimizer["param_groups"]] == [0.01, 0.0]
    assert "weight_decay" not in optimizer["optimizer_state_dict"]["param_groups"][0]  # stage 3 would give it to all
    for name in (MODEL_FILE, f"zero_pp_rank_0_{MODEL_FILE}"):
        model = torch.load(root / name)
        assert (model["global_steps"], model["epoch"], model["lr_scheduler"]) == (2, 7, {"last_batch_iteration": 1})
        assert_identical(model["module"]["shift"], seeded(Net).shift)
    with open_checkpoint(tmp_path / "run") as ours, open_checkpoint(tmp_path / "out") as back:
        assert_identical(contents(back), contents(ours))
        assert (back.run.ties, back.run.frozen, back.run.scheduler) == (
            ours.run.ties,
            ours.run.frozen,
            ours.run.scheduler,
        )


def with_unused_layer():
    model = Net()
    model.unused = nn.Linear(2, 3)
    return model


def test_a_weight_that_never_had_a_gradient_gets_empty_moments(tmp_path):
    save_ours(with_unused_layer, tmp_path / "run")
    offline.convert(tmp_path / "run", tmp_path / "out")
    with open_checkpoint(tmp_path / "out") as back:
        assert_identical(back.read(Key("state", "unused.weight", "exp_avg_sq")), torch.zeros(3, 2))
        assert back.run.scalars["unused.weight"] == {"step": 2}


def test_a_name_cannot_lead_a_conversion_out_of_its_folder(tmp_path):
    with editing(Trained().zero2(tmp_path / "run", 1) / TAG / MODEL_FILE) as states:
        states["module"]["../../../outside"] = torch.ones(1)
    with pytest.raises(CheckpointError, match="outside"):
        offline.convert(tmp_path / "run", tmp_path / "out", "deepspeed")
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("command", [offline.export, offline.convert])
def test_nothing_is_replaced(command, tmp_path):
    run = Trained().zero2(tmp_path / "run", 1)
    command(run, tmp_path / "out")
    before = files_in(tmp_path)
    for out in (tmp_path / "out", run / "latest"):
        with pytest.raises(ConfigError, match="another --out"):
            command(run, out)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("command", [offline.export, offline.convert])
def test_damage_is_not_copied(command, tmp_path):
    trained = Trained()
    path = trained.optimizer_file(trained.zero2(tmp_path / "run", 1), 0)
    flip_a_bit_of(trained.value("back.weight"), path)
    with pytest.raises(CheckpointError, match=path.name):
        command(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_full_disk_leaves_no_half_conversion(tmp_path, monkeypatch):
    run, allowed = Trained().zero2(tmp_path / "run", 1), iter(range(9))

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CheckpointError, match="No space left"):
        offline.convert(run, tmp_path / "out", "deepspeed")
    assert not (tmp_path / "out").exists()


class Wide(nn.Module):
    """Six weights of 9 MB, so 160 MB with Adam's state."""

    SIDE = 1500

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(self.SIDE, self.SIDE) for _ in range(6))

    def forward(self, **_):
        return sum(weight[0, 0] for weight in self.weights)


M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def peak_growths(calls):
    def kilobytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    # Real tensors are mapped one by one. Ones as small as these would come from the heap, whose gaps vary by run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    growths = []
    for name, *arguments in calls:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = kilobytes("VmRSS")
        getattr(offline, name)(*arguments)
        growths.append(1024 * (kilobytes("VmHWM") - before))
    return growths


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's count of peak memory")
def test_memory_is_a_few_times_the_largest_tensor(tmp_path):
    theirs = Trained(Wide, lambda model: torch.optim.AdamW(model.parameters())).zero2(tmp_path / "theirs", 2)
    ours, universal = tmp_path / "ours", tmp_path / "universal"
    calls = [("convert", theirs, ours), ("convert", ours, universal)]
    for folder in (theirs, ours, universal):
        calls += [("inspect", folder), ("verify", folder), ("export", folder, f"{folder}-out")]
    (growths,) = run_ranks(1, peak_growths, calls)
    largest = 4 * Wide.SIDE**2
    assert largest / 2 < max(growths) < 2.5 * largest


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_vl_moe"], ids=["inf in the config", "asks for a shape"])
def test_an_export_of_an_odd_architecture_is_the_engines(name, tmp_path):
    engine = sw.initialize(model=tiny_model(name), config={"train_batch_size": 1})[0]
    engine.save_checkpoint(tmp_path / "run")
    engine.export(tmp_path / "expected", torch.bfloat16)
    offline.export(tmp_path / "run", tmp_path / "out", torch.bfloat16)
    assert_identical(*(load_file(tmp_path / folder / "model.safetensors") for folder in ("out", "expected")))
