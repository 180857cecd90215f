import csv
import shutil
from dataclasses import replace

import pytest
import torch
from matplotlib.image import imread
from transformers import AutoModelForCausalLM

from shardwise.errors import CheckpointError, ConfigError
from shardwise.launch.events import ignore
from shardwise.recipes.finetune.defaults import usual_lr
from shardwise.recipes.finetune.output.plot import draw_losses
from shardwise.recipes.finetune.settings import Saving
from shardwise.recipes.finetune.training_data import DataFlags
from tests.recipes.runs import make_request, run, run_job, saved_steps, unbroken, weights, with_flags
from tests.recipes.tiny import documents, encode_all, plain_loss, row_documents, write_records
from tests.support.ranks import run_ranks
from tests.support.s3 import with_variables

UNSEEN = ["42 42 zq the 42 xv", "kj a box", "of w"]  # learning the run's few words first helps with these, then harms


def validated(folder, **flags):
    request, held_out = make_request(folder, **flags), write_records(folder / "held.jsonl", UNSEEN)
    reading = DataFlags(eval_data=[str(held_out)])
    return replace(request, reading=reading, eval_every=2, steps=11, saving=Saving(every=3, keep=1))


def loss_of(folder):
    with torch.no_grad():
        return plain_loss(AutoModelForCausalLM.from_pretrained(folder), encode_all(UNSEEN)).item()


@pytest.mark.parametrize(("ranks", "flags"), [(1, {}), (3, {}), (2, {"tp": 2}), (2, {"sp": 2})], ids=str)
def test_the_validation_loss_is_the_plain_models(tmp_path, ranks, flags):
    evals = dict(run(request := validated(tmp_path, model_changes={}, **flags), ranks)["eval_losses"])
    assert list(evals) == [0, 2, 4, 6, 8, 10, 11]
    assert [evals[0], evals[11]] == pytest.approx([loss_of(request.model), loss_of(request.out / "model")], rel=1e-5)


def test_validating_changes_nothing_and_survives_a_stop(tmp_path):
    request = replace(validated(tmp_path), report_to=("csv",))
    whole = unbroken(request)
    run(request, stop_at=5)
    assert run(request)["eval_losses"] == whole["eval_losses"]
    run(plain := replace(request, out=tmp_path / "plain", reading=DataFlags(), eval_every=None))
    assert weights(request.out) == weights(plain.out)
    with (request.out / "metrics.csv").open() as file:
        rows = [[int(row["step"]), float(row["eval/loss"])] for row in csv.DictReader(file) if row["eval/loss"]]
    assert (rows, (request.out / "tensorboard").exists()) == (whole["eval_losses"], False)
    assert imread(request.out / "loss.png").std() > 0


def test_the_best_checkpoint_is_kept_beside_the_last_and_can_be_the_model(tmp_path):
    result = run(request := validated(tmp_path, lr=0.05))
    best, loss = min(result["eval_losses"][1:], key=lambda point: point[1])
    assert result["best_step"] == best < 11
    assert saved_steps(request.out) == [best, 11]
    last = weights(request.out)
    assert run(replace(request, saving=replace(request.saving, best=True)), 2)["model_step"] == best
    assert loss_of(request.out / "model") == pytest.approx(loss, rel=1e-5)
    run(request)
    assert weights(request.out) == last


def test_other_validation_data_starts_the_search_for_the_best_anew(tmp_path):
    run(request := validated(tmp_path))
    write_records(tmp_path / "held.jsonl", documents(3))
    with pytest.raises(ConfigError, match="was not validated on this"):
        run(request)
    result = run(replace(request, steps=14))
    assert [step for step, _ in result["eval_losses"]] == [11, 12, 14]
    assert "sought anew" in result["notes"]


def test_what_is_validated_on_is_not_trained_on(tmp_path):
    request, texts = validated(tmp_path), [f"{text} {number}" for number, text in enumerate(documents(40, 4))]
    write_records(request.data, texts)
    job = replace(request, data=str(tmp_path / "*.jsonl")).prepare(1, tmp_path, ignore)
    assert sorted(row_documents(job.tokens.open())) == sorted(encode_all(texts))
    job = replace(request, reading=DataFlags(eval_data=["0.25"])).prepare(1, tmp_path, ignore)
    trained, held = (row_documents(each.open()) for each in (job.tokens, job.validation.tokens))
    assert (sorted(trained + held), len(held)) == (sorted(encode_all(texts)), pytest.approx(10, abs=2))
    for wrong, words in (([str(request.data)], "is all of --data"), (["100%"], "below 1"), ([], "--eval-every needs")):
        with pytest.raises(ConfigError, match=words):
            replace(request, reading=DataFlags(eval_data=wrong)).prepare(1, tmp_path, ignore)


def test_the_plot_shows_both_losses():
    lines = draw_losses({1: 3.0, 2: 2.0}, [[0, 4.0], [2, 2.5]], None).axes[0].lines
    shown = {line.get_label(): line.get_xydata().tolist() for line in lines}
    assert shown == {"training": [[1, 3.0], [2, 2.0]], "validation": [[0, 4.0], [2, 2.5]]}


def test_defaults_follow_the_data_and_the_model_and_a_resume_keeps_the_runs(tmp_path):
    request = replace(make_request(tmp_path, model_changes={"n_positions": 1024}), seq_len=None, steps=2)
    write_records(request.data, [{"prompt": "a box " * 150, "completion": "42"}])
    terms = [with_flags(request, batch_size=None).prepare(ranks, tmp_path, ignore).terms for ranks in (1, 6)]
    assert [(each.seq_len, each.batch_size) for each in terms] == [(512, 4), (512, 6)]
    assert [usual_lr(size, False, False) for size in (1e8, 1e9, 8e9, 7e10)] == [1e-4, 5e-5, 2e-5, 1e-5]
    run(replace(with_flags(request, precision="bf16"), seq_len=400))
    terms = with_flags(request, lr=None, batch_size=None).prepare(1, tmp_path, ignore).terms
    assert (terms.seq_len, terms.batch_size, terms.precision, terms.config["optimizer.params.lr"]) == (
        400,
        5,
        "bf16",
        0.01,
    )


def test_a_run_with_its_checkpoints_in_a_bucket_outlives_its_machine(tmp_path, bucket):
    request = validated(tmp_path, model_changes={}, architecture="llama", lr=0.05)
    whole = unbroken(request)
    request = replace(request, saving=replace(request.saving, place=f"{bucket.url}/run"))
    job = request.prepare(2, tmp_path, ignore)
    assert f"saved in {bucket.url}/run" in run_ranks(2, with_variables, bucket.variables, run_job, job, 7)[0]
    assert not (request.out / "checkpoints").exists()
    shutil.rmtree(request.out)
    result = run(request := replace(request, saving=replace(request.saving, best=True)))
    assert (result["resumed_from"], result["losses"][7:]) == (7, pytest.approx(whole["losses"][7:], rel=1e-4))
    assert loss_of(request.out / "model") == pytest.approx(dict(whole["eval_losses"])[whole["best_step"]], rel=1e-4)
    secret = bucket.variables["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in path.read_bytes() for path in request.out.rglob("*") if path.is_file())
    other = replace(request, out=tmp_path / "other", seed=4)
    with pytest.raises(ConfigError, match="--seed 3"):
        run(other)
    assert run(replace(other, steps=2, saving=replace(other.saving, overwrite=True)))["resumed_from"] is None
    assert [name for name in bucket.files.ls(f"{bucket.url}/run", refresh=True) if "global_step" in name] == [
        f"{bucket.url.removeprefix('s3://')}/run/global_step2"
    ]


def test_no_checkpoint_holds_a_secret_from_the_config(tmp_path):
    run(request := replace(make_request(tmp_path, config={"comet": {"api_key": "Hush"}, "hf_token": "Hush"}), steps=1))
    assert not any(b"Hush" in path.read_bytes() for path in request.out.rglob("*") if path.is_file())


def test_a_store_that_refuses_stops_the_run_before_it_trains(tmp_path, bucket):
    request = replace(make_request(tmp_path), saving=Saving(place=f"{bucket.url}/run"))
    bucket.proxy.fault = lambda request: 403
    with pytest.raises(CheckpointError, match="cannot look for the run's checkpoints") as caught:
        run(request)
    assert "remove" not in str(caught.value)
