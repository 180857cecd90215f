import json
import os
import socket
import subprocess
import sys

import pytest
from transformers import AutoTokenizer, T5Config
from typer.testing import CliRunner

from shardwise.cli.app import app
from shardwise.launch import local as launcher
from tests.recipes.tiny import documents, save_tiny_model, write_records
from tests.support.forks import run_python

TRAIN = ["train", "base", "--data", "a.jsonl", "--out", "run", "--steps", "4", "--batch-size", "3", "--lr", "0.01"]
LORA = [*TRAIN, "--lora-rank", "3"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    save_tiny_model(tmp_path / "base")
    write_records(tmp_path / "a.jsonl", documents(60))
    return tmp_path


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def result_of(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def python(*arguments):
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    command = ["-m", "torch.distributed.run", "--nproc-per-node", "2", *where, "-m", "shardwise", *arguments]
    return run_python(*command, ranks=2)


@pytest.mark.parametrize("command", [[], ["train"], ["eval"], ["demo"]], ids=str)
def test_help_has_an_example(command):
    assert " ".join(["Example: shardwise", *command]) in " ".join(invoke(*command, "--help").stdout.split())


@pytest.mark.parametrize(("arguments", "status"), [(["train", "--help"], 0), (["eval", "m", "--data", "absent"], 2)])
def test_help_and_plain_mistakes_do_not_wait_for_torch(arguments, status):
    done = python("-X", "importtime", "-m", "shardwise", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert imported & {"typer", "torch", "transformers"} == {"typer"}


def test_one_rank_new_ranks_and_torchrun_train_alike(folder):
    (folder / "run/model/.left-by-a-killed-export").mkdir(parents=True)
    alone = result_of(*TRAIN)
    assert alone["losses"][-1] < alone["losses"][0] - 0.5
    assert alone["tokens_per_second"] > 0
    assert 1e7 < alone["peak_memory_bytes"] < 1e11
    assert result_of(*TRAIN)["losses"] == alone["losses"]
    assert invoke(*TRAIN).stdout.startswith("The run was finished already")
    (folder / "random.py").write_text("raise SystemExit('a file in the working folder was imported')")
    started = run_python("-m", "shardwise", *TRAIN, "--out", "run2", "--ranks", "2", "--json")  # on new interpreters
    (folder / "random.py").unlink()
    for done in (started, torchrun(*TRAIN, "--out", "run3", "--json")):
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["losses"] == pytest.approx(alone["losses"], rel=1e-5)
        assert done.stderr.count("4/4  loss") == 1
    base = result_of("eval", "base", "--data", "a.jsonl", "--against", "base")
    tuned = result_of("eval", "run2/model", "--data", "a.jsonl", "--against", "base")
    assert tuned["perplexity"] < base["perplexity"]
    assert tuned["kl"] > base["kl"] == 0


def test_the_lora_flags_reach_the_adapter_and_eval_takes_it(folder):
    flags = [*LORA, "--lora-alpha", "7.5", "--lora-dropout", "0.1", "--lora-targets", "up_proj, self_attn.v_proj"]
    assert "The adapter is in run/model" in invoke(*flags).stdout
    config = json.loads((folder / "run/model/adapter_config.json").read_text())
    keys = ["r", "lora_alpha", "lora_dropout", "target_modules", "base_model_name_or_path"]
    assert [config[key] for key in keys] == [3, 7.5, 0.1, ["up_proj", "v_proj"], str(folder / "base")]
    apart = result_of("eval", "run/model", "--data", "a.jsonl", "--against", "base")
    assert "The model is in run/model" in invoke(*flags, "--merge").stdout
    merged = result_of("eval", "run/model", "--data", "a.jsonl", "--against", "base")
    assert merged["perplexity"] == pytest.approx(apart["perplexity"], rel=1e-5)
    assert apart["kl"] > 1e-3


def test_a_preview_marks_the_targets_and_plan_counts_the_steps_that_train_takes(folder):
    (folder / "pairs.csv").write_text("q;a\n" + "the rank;a \x1b[2J box\n" * 40)
    data = ["base", "--data", "pairs.csv", "--data", "a.jsonl", "--columns", "instruction=q,output=a"]
    shown = invoke("train", *data, "--preview").stdout
    assert "<turn>user\nthe rank<end>\n<turn>assistant\n⟦a \\x1b[2J box<end>⟧" in shown
    assert "40 conversations, 60 texts" in shown
    assert not (folder / "run").exists()
    planned = result_of("plan", *data, "--memory", "8GB", "--batch-size", "3", "--stage", "0", "--recompute", "none")
    done = invoke("train", *data, "--out", "run", "--batch-size", "3", "--epochs", "1", "--json")
    assert json.loads(done.stdout)["steps"] == planned["steps_per_epoch"] > 5
    assert "AdamW in fp32 at a rate of 0.0001, cosine" in done.stderr
    assert result_of("eval", *data)["tokens"] == result_of("train", *data, "--preview")["targets"]


def test_overwrite_takes_a_folder_and_a_divergence_on_ranks_is_one_message(folder):
    (folder / "run").mkdir()
    (folder / "run/notes.txt").write_text("mine")
    assert invoke(*TRAIN).exit_code == 2
    done = run_python("-m", "shardwise", *TRAIN, "--lr", "1e12", "--ranks", "2", "--overwrite", ranks=2)
    assert (done.returncode, done.stdout, done.stderr.count("Error: ")) == (1, "", 1)
    assert done.stderr.splitlines()[-1].startswith("Error: The run has diverged")
    assert not (folder / "run/model").exists()


def test_a_mistake_under_torchrun_is_told_once(folder):
    done = torchrun(*TRAIN, "--data", "absent.txt")
    assert done.returncode != 0
    assert done.stderr.count("cannot read the data file absent.txt") == 1


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


def remove(pattern):
    return lambda folder: [file.unlink() for file in folder.glob(pattern)]


def outgrow_the_embeddings(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    tokenizer.add_tokens([f"unused{i}" for i in range(20)] + ["every tensor"])
    tokenizer.save_pretrained(folder / "base")


MISTAKES = {
    "missing model": (None, ["train", "./absent", *TRAIN[2:]], "absent"),
    "no weights": (remove("base/*.safetensors"), TRAIN, "has no weights"),
    "no tokenizer": (remove("base/tokenizer*"), TRAIN, "tokenizer"),
    "broken tokenizer": (write("base/tokenizer.json", "{"), TRAIN, "cannot read the tokenizer"),
    "foreign tokenizer": (outgrow_the_embeddings, TRAIN, "only 320 embeddings"),
    "unknown architecture": (write("base/config.json", '{"model_type": "novel"}'), TRAIN, "novel"),
    "not causal": (lambda folder: T5Config().save_pretrained(folder / "base"), TRAIN, "causal language models"),
    "too long": (None, [*TRAIN, "--seq-len", "65"], "64 positions"),
    "malformed data": (write("a.jsonl", '{"text": "a"}\n{"text"'), TRAIN, "a.jsonl, line 2"),
    "name with markup": (None, [*TRAIN, "--data", "[/b]\x1b[2J:x:"], r"[/b]\x1b[2J:x:"),
    "misspelt key": (write("c.json", '{\n"zero": 1}'), [*TRAIN, "--config", "c.json"], "c.json, line 2"),
    "unknown optimizer": (write("c.json", '{"optimizer": {"type": "Adem"}}'), [*TRAIN, "--config", "c.json"], "Adem"),
    "contradiction": (write("c.json", '{"train_batch_size": 4}'), [*TRAIN, "--config", "c.json"], "contradicts"),
    "tp that does not divide": (None, [*TRAIN, "--tp", "3"], "--tp 3 does not divide the 2 ranks"),
    "no such target": (None, [*LORA, "--lora-targets", "q_proj,c_fc"], "'c_fc' names no layer"),
    "the head as target": (None, [*LORA, "--lora-targets", "lm_head"], "Choose from down_proj, embed_tokens"),
    "no target": (None, [*LORA, "--lora-targets", " , "], "names no layer"),
    "dropout of all": (None, [*LORA, "--lora-dropout", "1"], "less than 1"),
    "alpha of nothing": (None, [*LORA, "--lora-alpha", "nan"], "positive"),
    "alpha without a rank": (None, [*TRAIN, "--lora-alpha", "8"], "Add --lora-rank"),
    "merge without a rank": (None, [*TRAIN, "--merge"], "Add --lora-rank"),
    "an adapter to train": (write("base/adapter_config.json", "{}"), TRAIN, "has no adapter_model.safetensors"),
    "unknown tracker": (None, [*TRAIN, "--report-to", "tensorbored"], "tensorbored"),
    "best of nothing": (None, [*TRAIN, "--best"], "Add --eval-data"),
    "secret in a URL": (None, [*TRAIN, "--checkpoints", "s3://key:secret@bucket/run"], "credentials"),
    "no template": (None, [*TRAIN, "--chat-template", "./absent.jinja"], "is no file, no model"),
    "out is a file": (None, [*TRAIN, "--out", "a.jsonl/run"], "not a folder"),
    "finished run": (lambda folder: save_tiny_model(folder / "old/model"), [*TRAIN, "--out", "old"], "exists"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_one_message_before_any_rank_starts(folder, monkeypatch, mistake):
    spoil, arguments, words = MISTAKES[mistake]
    if spoil:
        spoil(folder)
    monkeypatch.setattr(launcher, "launch", lambda *_: pytest.fail("ranks were started"))
    result = invoke(*arguments, "--ranks", "2")
    last = result.stderr.splitlines()[-1]
    assert (result.exit_code, result.stdout, result.stderr.count("Error: ")) == (2, "", 1)
    assert last.startswith("Error: ")
    assert words in last
    assert not (folder / "run").exists()


def test_ranks_must_agree_with_torchrun(folder, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    result = invoke(*TRAIN, "--ranks", "2")
    assert result.exit_code == 2
    assert "contradicts the 3 ranks" in result.stderr
