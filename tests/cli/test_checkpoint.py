import json
import os

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from tests.checkpoint.deepspeed.synthetic import MODEL_FILE, TAG, Trained, editing
from tests.cli.test_commands import invoke, python, result_of
from tests.export.test_offline import save_ours
from tests.support.models import llama


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    save_ours(llama, folder, steps=1, tag="first")
    save_ours(llama, folder)
    return str(folder)


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Trained().zero3(tmp_path / "run", 2)


def words_of(*arguments):
    result = invoke("checkpoint", *arguments)
    assert result.exit_code == 0, result.output
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("command", [[], ["inspect"], ["verify"], ["export"], ["convert"]], ids=str)
def test_help_has_an_example(command):
    assert " ".join(["Example: shardwise checkpoint", *command]) in " ".join(words_of(*command, "--help"))


def test_help_does_not_wait_for_torch():
    done = python("-X", "importtime", "-m", "shardwise", "checkpoint", "export", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, imported & {"typer", "torch", "transformers"}) == (0, {"typer"})


def test_inspect_is_a_table(ours):
    lines = words_of("inspect", ours)
    assert {
        "Step 2, after 12 samples",
        "Saved on 2 data rank(s), 1 tensor rank(s), ZeRO stage 3, fp32",
        f"Model LlamaForCausalLM, {llama().num_parameters():,} parameters",
        "Client state epoch",
        "Other tags first",
        "model.embed_tokens.weight 67 x 32 float32 25.7 kB exp_avg, exp_avg_sq, tied to lm_head.weight",
        "model.layers.{0..1}.mlp.up_proj.weight 37 x 32 float32 28.4 kB exp_avg, exp_avg_sq",
    } <= set(lines)
    assert result_of("checkpoint", "inspect", ours, "--tag", "first")["step"] == 1


def test_inspect_as_json(theirs):
    result = result_of("checkpoint", "inspect", "run")
    assert (result["format"], result["data_size"], result["skipped_steps"]) == ("DeepSpeed ZeRO-3", 2, 1)
    assert [group["options"]["lr"] for group in result["groups"]] == [0.01, 0.02]
    tensors = {tensor.pop("name"): tensor for tensor in result["tensors"]}
    assert tensors["frozen.bias"] == {
        **{"kind": "weight", "shape": [13], "dtype": "float32", "bytes": 52, "states": [], "tied": [], "frozen": True}
    }
    assert result["bytes"] == sum(tensor.nbytes for tensor in Trained().expected().values())


def test_names_from_the_file_stay_text(tmp_path):
    with editing(Trained(entries={"[red]\x1b[2J": 1}).zero2(tmp_path, 1) / TAG / MODEL_FILE) as states:
        states["module"]["a\nStep 9\u202e{0}"] = torch.ones(1)
    lines = words_of("inspect", str(tmp_path))
    assert {r"Client state [red]\x1b[2J", r"a\nStep 9\u202e{0} 1 float32 4 B frozen"} <= set(lines)


def test_there_and_back_and_out(ours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "1")  # as in a shell of a cluster's job, where no other rank will come
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "load_universal" in words_of("convert", ours, "--out", "there")[0]
    assert result_of("checkpoint", "convert", "there", "--out", "back")["to"] == "shardwise"
    assert words_of("verify", "back") == ["back/global_step2 is sound (shardwise 1, step 2)."]
    for folder, out in ((ours, "direct"), ("back", "round")):
        assert result_of("checkpoint", "export", folder, "--out", out, "--dtype", "bf16")["tensors"] == 20
        assert json.loads((tmp_path / out / "config.json").read_text())["dtype"] == "bfloat16"
    torch.testing.assert_close(*(load_file(f"{out}/model.safetensors") for out in ("direct", "round")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["inspect", "absent"], "absent does not exist"),
        (["inspect", "."], "holds no finished checkpoint"),
        (["inspect", "run/latest"], "is a file"),
        (["verify", "run", "--tag", "other"], "run/other"),
        (["verify", "run", "--tag", "../run"], "cannot be a tag"),
        (["export", "run", "--out", "out", "--config", "absent.json"], "absent.json"),
        (["export", "run", "--out", "run/latest/out"], "Cannot write"),
        (["convert", "run", "--out", "run"], "would replace it"),
        (["convert", "run", "--out", "run/latest/out", "--to", "deepspeed"], "Cannot write"),
    ],
    ids=str,
)
def test_a_mistake_gets_one_message(arguments, words, theirs):
    result = invoke("checkpoint", *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("Error: ")) == (2, "", 1)
    assert words in result.stderr.splitlines()[-1]
    assert os.listdir() == ["run"]


@pytest.mark.parametrize("source", ["ours", "theirs"])
def test_verify_names_a_damaged_file(source, theirs):
    words_of("convert", "run", "--out", "ours")
    folder = theirs if source == "theirs" else theirs.with_name("ours")
    path = max((folder / TAG).glob("*_optim_*" if source == "theirs" else "*.safetensors"))
    data = path.read_bytes()
    last = Trained().value("back.weight", "exp_avg")[-1].numpy().tobytes()
    path.write_bytes(data.replace(last, bytes(len(last))))
    assert invoke("checkpoint", "inspect", str(folder)).exit_code == 0
    result = invoke("checkpoint", "verify", str(folder))
    assert result.exit_code == 2
    assert f"{path} is damaged" in result.stderr


def test_every_command_takes_a_url(ours, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, up = f"{bucket.url}/run", ("convert", ours, "--out", f"{bucket.url}/run", "--to", "shardwise")
    assert result_of("checkpoint", *up)["out"] == f"{url}/global_step2"
    assert words_of("verify", url) == [f"{url}/global_step2 is sound (shardwise 1, step 2)."]
    here, there = (result_of("checkpoint", "inspect", folder) for folder in (ours, url))
    assert there["tensors"] == here["tensors"]
    words_of("convert", url, "--out", "down")
    for folder, out in ((ours, "a"), (url, "b"), ("down", "c")):
        words_of("export", folder, "--out", out)
    first, *others = (load_file(f"{out}/model.safetensors") for out in "abc")
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
    for arguments, words in (
        (up, "would replace it"),
        (("convert", ours, "--out", f"{bucket.url}/other"), "DeepSpeed cannot load from"),
        (("export", url, "--out", f"{bucket.url}/model"), "Give a local path"),
        (("export", url, "--out", "merged", "--merge"), "holds no adapter"),
        (("inspect", f"{url}?token=hunter2"), "has credentials or a query"),
    ):
        result = invoke("checkpoint", *arguments)
        assert (result.exit_code, words in result.stderr, "hunter2" in result.output) == (2, True, False), result.output
    assert sorted(os.listdir()) == ["a", "b", "c", "down"]


@pytest.mark.parametrize("exclude", [False, True])
def test_an_adapter_in_a_bucket_is_exported_as_from_a_disk(exclude, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    engine = sw.initialize(model=model, config={"train_batch_size": 1})[0]
    exports = []
    for number, place in enumerate(("run", bucket.url)):
        engine.save_checkpoint(place, exclude_frozen_parameters=exclude)
        words_of("export", place, "--out", f"adapter{number}")
        words_of("export", place, "--out", f"merged{number}", "--merge")
        exports.append(
            [load_file(next(tmp_path.glob(f"{out}{number}/*.safetensors"))) for out in ("adapter", "merged")]
        )
    torch.testing.assert_close(*exports, rtol=0, atol=0)
