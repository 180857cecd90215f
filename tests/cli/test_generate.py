"""`shardwise generate` against transformers on the same folder."""

import builtins
import json
import shutil
import signal
import sys

import pytest
import torch
from typer.testing import CliRunner

from shardwise.cli.app import app
from shardwise.cli.commands.chat import _piped_lines
from shardwise.launch.terminal import printable
from shardwise.recipes.generate.replies import Replies
from tests.cli.test_commands import invoke, python, result_of
from tests.recipes.tiny import documents, save_tiny_model, tiny_model, tiny_tokenizer, write_records
from tests.support.forks import run_python

BASE = ["generate", "base", "--max-new-tokens", "6"]
ASK = [*BASE, "--prompt", "the shard holds"]
TRAIN = ["train", "base", "--data", "a.jsonl", "--steps", "2", "--batch-size", "3", "--lr", "0.03"]
CONTEXT = {"max_position_embeddings": 128}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    save_tiny_model(tmp_path / "base", **CONTEXT)
    return tmp_path


def expected(*turns, system=None, raw=False, model=None, length=6, **options):
    tokenizer, model = tiny_tokenizer(), model or tiny_model(**CONTEXT)
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += [{"role": ("user", "assistant")[place % 2], "content": turn} for place, turn in enumerate(turns)]
    text = turns[0] if raw else tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    tokens = torch.tensor([tokenizer.encode(text)])
    new = model.eval().generate(tokens, max_new_tokens=length, **options)[0, tokens.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def chat(text, *flags):
    return CliRunner().invoke(app, [*BASE, *flags], input=text, catch_exceptions=False)


def test_the_reply_is_transformers():
    result = result_of(*ASK)
    assert (result["text"], result["path"], result["new_tokens"]) == (expected("the shard holds"), "fused", 6)
    assert result["decode_tokens_per_second"] > 0
    assert invoke(*ASK).stdout == f"{printable(result['text'])}\n"
    assert result_of(*ASK, "--system", "a box")["text"] == expected("the shard holds", system="a box")
    penalized = expected("the shard holds", raw=True, repetition_penalty=9.0)
    assert result_of(*ASK, "--raw", "--repetition-penalty", "9")["text"] == penalized


def test_a_reply_that_is_cut_says_why():
    assert "because --max-new-tokens is 6" in invoke(*ASK).stderr
    assert "context of 128 tokens is full" in invoke(*BASE, "--raw", "--prompt", "<end>" * 126).stderr


def test_a_quantized_folder_runs_as_dtype_does():
    result_of("quantize", "base", "--bits", "4.5", "--method", "rtn", "--out", "packed")
    assert result_of("generate", "packed", *ASK[2:])["text"] == result_of(*ASK, "--dtype", "int4")["text"]


def test_a_batch_on_two_ranks():
    done = run_python("-m", "shardwise", *ASK, "--prompt", "a", "--tp", "2", "--json", ranks=2)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["texts"] == [expected("the shard holds"), expected("a")]


def test_it_is_greedy_unless_asked_and_follows_the_rest_of_the_generation_config(folder):
    settings = {"do_sample": True, "temperature": 9.0, "num_beams": 2, "no_repeat_ngram_size": 1}
    (folder / "base/generation_config.json").write_text(json.dumps(settings))
    result = result_of(*ASK)
    assert (result["text"], result["path"]) == (expected("the shard holds", no_repeat_ngram_size=1), "model")
    assert "no_repeat_ngram_size" in result["path_reason"]
    first, again, other = (result_of(*ASK, "--top-p", "0.9", "--seed", seed)["text"] for seed in "112")
    assert first == again != other


def test_output_does_not_drive_the_terminal(monkeypatch):
    monkeypatch.setattr("shardwise.recipes.generate.text_stream.TextStream.add", lambda *_: "\x1b[2J\x9b")
    for flags in ([], ["--prompt", "a"], ["--json"]):
        shown = invoke(*ASK, *flags).stdout
        assert "[2J" in shown
        assert not {"\x1b", "\x9b"} & {*shown}


def test_what_training_leaves(folder):
    import peft
    from transformers import AutoModelForCausalLM

    def text(model, *flags):
        return result_of("generate", model, *ASK[2:], *flags)["text"]

    write_records(folder / "a.jsonl", documents(20))
    result_of(*TRAIN, "--out", "run")
    result_of(*TRAIN, "--out", "lora", "--lora-rank", "3")
    tuned = expected("the shard holds", model=AutoModelForCausalLM.from_pretrained("run/model"))
    adapted = expected("the shard holds", model=peft.PeftModel.from_pretrained(tiny_model(**CONTEXT), "lora/model"))
    assert text("run") == text("run/checkpoints") == tuned != expected("the shard holds")
    assert text("lora") == text("base", "--adapter", "lora") == adapted != expected("the shard holds")
    shutil.rmtree("run/model")
    assert text("run") == tuned
    for file in (folder / "base").glob("tokenizer*"):
        file.unlink()
    assert "has no tokenizer. Give --tokenizer" in invoke("generate", "run", "--prompt", "a").stderr
    assert text("run", "--tokenizer", "lora/model") == tuned


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "a " * 200], "leaves no room in the context of base, which holds 128"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--prompt", "a", "--dtype", "int9"], "int9"),
        (["--prompt", "a", "--adapter", "base"], "has no adapter_config.json"),
        (["--prompt", "a", "--raw", "--system", "b"], "which --raw skips"),
        (["--prompt", "a", "--temperature", "0", "--top-k", "3"], "contradicts --top-k"),
        (["--prompt", "a", "--temperature", "inf"], "finite"),
        (["--tp", "2"], "A chat runs on one rank"),
    ],
)
def test_mistakes(flags, message):
    result = invoke(*BASE, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_mistake_does_not_wait_for_torch():
    done = python("-X", "importtime", "-m", "shardwise", *ASK, "--repetition-penalty", "0")
    assert done.returncode == 2
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_piped_chat_remembers_and_computes_its_start_once():
    first = expected("a box")
    replies = [first, expected("a box", first, "the rank"), expected("the rank")]
    lines = "\ufeffa box\r\n\nthe rank\n/clear\nthe rank"
    assert chat(lines).stdout == "".join(f"{printable(reply)}\n" for reply in replies)
    once, twice = (json.loads(chat(text, "--json").stdout) for text in ("a box", "a box\n/clear\na box"))
    assert (twice["texts"], twice["prompt_tokens"]) == ([first, first], once["prompt_tokens"] + 1)
    assert json.loads(chat("", "--json").stdout)["texts"] == []
    full = chat("a box\n" * 9)
    assert full.exit_code == 2
    assert "context is full" in full.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_piped_lines_may_have_any_unicode_encoding(folder, monkeypatch, encoding):
    (folder / "turns").write_bytes("a café\r\n\r\nthe rank\rlast".encode(encoding))
    with (folder / "turns").open(newline="\n") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert list(_piped_lines()) == ["a café", "the rank", "last"]


def test_a_piped_line_that_is_no_text_is_named():
    result = chat("a box\na café\n".encode("latin-1"))
    assert result.exit_code == 2
    assert "standard input, line 2" in result.stderr


def test_at_a_terminal_ctrl_c_stops_a_reply_and_a_full_context_loses_nothing(monkeypatch):
    lines, put = iter(["a box", "^C", "a " * 200, "the rank"]), Replies.put

    def typed(_):
        if (line := next(lines, None)) is None:
            raise EOFError
        return signal.raise_signal(signal.SIGINT) if line == "^C" else line

    def interrupted(replies, tokens):
        put(replies, tokens)
        if replies.counts == [2]:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(builtins, "input", typed)
    monkeypatch.setattr(Replies, "put", interrupted)
    with CliRunner().isolation():
        monkeypatch.setattr(type(sys.stdin), "isatty", lambda stream: stream is sys.stdin, raising=False)
    result = chat("", "--json")
    first = expected("a box", length=3)
    assert json.loads(result.stdout)["texts"] == [first, expected("a box", first, "the rank", length=3)]
    assert "context is full" in result.stderr
