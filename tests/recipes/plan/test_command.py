import json
import shlex

import pytest
import torch
from transformers import AutoConfig, LlamaConfig, T5Config
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app
from shardwise.config import load_config
from shardwise.recipes.finetune.settings import Flags, resolve_settings
from shardwise.recipes.plan.choices import Splits, batching
from shardwise.recipes.plan.hardware import parse_size
from tests.recipes.plan.support import invoke, plan
from tests.recipes.tiny import ARCHITECTURES, documents, save_tiny_model, tiny_model, write_records

WIDTHS_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
ONE_WAY = ["--stage=3", "--tp=1", "--no-activation-checkpointing"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().config.save_pretrained("tiny")
    LlamaConfig(num_hidden_layers=4).save_pretrained("1b")
    return tmp_path


def test_70b_on_64_gpus(folder):
    LlamaConfig(vocab_size=128256, num_hidden_layers=80, **WIDTHS_70B).save_pretrained("70b")
    machines = ["--ranks=64", "--device=cuda", "--memory=80GB", "--ranks-per-host=8", "--tp=8"]
    result = plan("70b", *machines, "--precision=bf16", "--seq-len=2048", "--batch-size=64", "--out=ds.json")
    assert result["parameters"] == 70_553_706_496
    rows = [row for row in result["choices"] if row["offload_optimizer"] == "none"]
    for row in rows:  # 2, 4 and 12 bytes for each parameter; the norms are whole on each tensor rank
        cut = {"weights": 2 / (64 if row["stage"] == 3 else 8), "optimizer": 12 / (64 if row["stage"] else 8)}
        for part, size in cut.items():
            assert row["memory_bytes"][part] == pytest.approx(size * result["parameters"], rel=1e-3)
    assert result["needed_memory_bytes"] <= 80e9
    assert result["cost"] <= 1.01 * min(row["cost"] for row in rows if row["fits"])
    assert not min(rows, key=lambda row: row["cost"])["fits"]
    config = load_config(folder / "ds.json", 64)
    assert (config.stage, config.tensor_size, config.precision) == (result["stage"], 8, "bf16")
    assert config.micro_batch_size * config.accumulation_steps == 8


def test_each_choice_is_a_config_and_offload_or_hybrid_sharding_moves_the_load(folder):
    machines = ["--ranks=4", "--ranks-per-host=2", "--device=cuda", "--memory=80GB", "--nvme-path=scratch"]
    result = plan("1b", *machines, *ONE_WAY, "--precision=fp32")
    rows = {(row["shard_size"], row["offload_optimizer"], row["offload_param"]): row for row in result["choices"]}
    plain, hybrid = rows[4, "none", "none"], rows[2, "none", "none"]
    assert hybrid["memory_bytes"]["optimizer"] == 2 * plain["memory_bytes"]["optimizer"]
    assert hybrid["traffic_bytes"]["replicas"] == 2 * result["parameters"]  # half of the fp32 gradients
    assert load_config(result["config"], 4).shard_size == 2
    peaks = [rows[4, *places]["peak_memory_bytes"] for places in [("none", "none"), ("cpu", "none"), ("cpu", "cpu")]]
    assert peaks[0] > peaks[1] > peaks[2]
    assert rows[4, "nvme", "nvme"]["disk_bytes"] == 16 * result["parameters"] // 4


def test_less_memory_takes_offload_then_the_disk_then_nothing(folder):
    common = ["1b", "--device=cuda", "--batch-size=1", "--precision=fp32", *ONE_WAY]
    assert plan(*common, "--memory=12GB")["offload_optimizer"] == "cpu"
    nearest = plan(*common, "--memory=12GB", "--host-memory=6GB", "--out=ds.json", status=1)
    assert "--nvme-path" in nearest["notes"][-1]
    assert not nearest["fits"]
    assert not (folder / "ds.json").exists()
    config = plan(*common, "--memory=12GB", "--host-memory=6GB", "--nvme-path=scratch")["config"]
    assert load_config(config, 1).offload_optimizer.nvme_path == str(folder / "scratch")
    text = invoke(*common, "--memory=1GB").stdout
    assert "Nothing fits. The nearest is stage 3" in text
    assert "--precision bf16" in text


def test_one_row_at_a_time_is_tried_when_memory_is_short(folder):
    common = ["1b", "--device=cuda", "--stage=0", "--tp=1", "--no-activation-checkpointing", "--host-memory=1TB"]
    common.append("--seq-len=256")
    roomy = plan(*common, "--memory=80GB")
    tight = plan(*common, f"--memory={roomy['needed_memory_bytes'] - 1}")
    assert {row["micro_batch_size"] for row in roomy["choices"]} == {4}
    assert {row["micro_batch_size"] for row in tight["choices"]} == {1, 4}


def test_train_and_initialize_take_the_config(folder):
    save_tiny_model(folder / "a b")
    write_records(folder / "FILE", documents(30))
    text = invoke("a b", "--memory=9GB", "--batch-size=2", "--out=ds.json", "--activation-checkpointing").stdout
    command = shlex.split(text.partition("Run it with: shardwise")[2].splitlines()[0])
    trained = CliRunner().invoke(app, [*command, "--steps=1", "--json"])
    assert json.loads(trained.stdout)["steps"] == 1, trained.output
    model = tiny_model()
    engine = sw.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config="ds.json")[0]
    assert engine.train_batch_size() == 2


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("seq_len", [100, 256, 2048])
def test_the_batch_is_cut_as_train_cuts_it_and_stays_whole(ranks, seq_len):
    usual = resolve_settings(Flags(batch_size=8 * ranks), ranks, seq_len, None)
    assert batching(ranks, Splits(), 8 * ranks, None, seq_len).micro_batch_size == usual.micro_batch_size
    assert batching(ranks, Splits(), 7 * ranks, 3, seq_len).batch_size == 7 * ranks


def test_a_model_with_no_policy_is_planned_without_tensor_parallelism(folder):
    AutoConfig.for_model("mamba", hidden_size=8, num_hidden_layers=1).save_pretrained("mamba")
    result = plan("mamba/config.json", "--ranks=4", "--memory=9GB", "--seq-len=2", "--no-activation-checkpointing")
    assert {row["tensor_size"] for row in result["choices"]} == {1}
    assert sum("left out" in note for note in result["notes"]) == 1


@pytest.mark.parametrize(
    "architecture",
    [name if name == "bert" else pytest.param(name, marks=pytest.mark.exhaustive) for name in ARCHITECTURES],
)
def test_recomputing_saves_memory_on_a_gpu(architecture, folder):
    tiny_model(architecture, num_hidden_layers=5).config.save_pretrained("model")
    rows = plan("model", "--memory=9GB", "--device=cuda", "--stage=0", "--seq-len=8")["choices"]
    activations = {row["activation_checkpointing"]: row["memory_bytes"]["activations"] for row in rows}
    assert activations[True] < activations[False]


def test_sizes():
    sizes = [parse_size(text, "") for text in ("24GB", " 1.5 tb", "80GiB", "512M", "2000000")]
    assert sizes == [24 * 10**9, 15 * 10**11, 80 << 30, 512 * 10**6, 2_000_000]


def config(text):
    return lambda folder: (folder / "tiny/config.json").write_text(text)


MISTAKES = {
    "no unit": (None, ["--memory=24"], "Give it a unit"),
    "no size": (None, ["--host-memory=-1GB"], "--host-memory '-1GB' is not a size"),
    "hosts": (None, ["--ranks=12", "--ranks-per-host=8"], "does not divide --ranks 12"),
    "tp": (None, ["--ranks=4", "--tp=3"], "--tp 3 does not divide"),
    "too long": (None, ["--seq-len=65"], "64 positions"),
    "bits without a rank": (None, ["--base-bits=4"], "Add --lora-rank"),
    "no such target": (None, ["--lora-rank=4", "--lora-targets=c_fc"], "'c_fc' names no layer"),
    "out exists": (None, ["--out=tiny/config.json"], "exists already"),
    "out has no folder": (None, ["--out=absent/ds.json"], "no folder absent"),
    "no config": (lambda folder: (folder / "tiny/config.json").unlink(), [], "has no config.json"),
    "broken config": (config('{\n"model_type"'), [], "line 2"),
    "unknown architecture": (config('{"model_type": "novel"}'), [], "novel"),
    "not causal": (lambda folder: T5Config().save_pretrained(folder / "tiny"), [], "causal language model"),
    "endless": (config('{"model_type": "llama", "num_hidden_layers": 1000000}'), [], "1,000,000 layers"),
    "unbuildable": (config('{"model_type": "llama", "vocab_size": -5}'), [], "config"),
}


@pytest.mark.parametrize(("spoil", "arguments", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_one_message(spoil, arguments, message, folder):
    if spoil:
        spoil(folder)
    done = invoke("tiny", "--memory=9GB", *arguments)
    errors = [line for line in done.stderr.splitlines() if line.startswith("Error:")]
    assert (done.exit_code, done.stdout, len(errors)) == (2, "", 1)
    assert message in done.stderr
