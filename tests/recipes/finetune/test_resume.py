"""Going on from a checkpoint. Signals and kills are in tests/launch/test_stopping.py."""

import errno
import fcntl
import json
import math
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.checkpoint.native import saving
from shardwise.errors import CheckpointError, ConfigError
from shardwise.launch.events import Progress, ignore
from shardwise.launch.notes import warnings_as_notes
from shardwise.materialize.pretrained import PretrainedTensors as StoredWeights
from shardwise.recipes.evaluate.request import EvalRequest
from shardwise.recipes.finetune import checkpoints
from shardwise.recipes.finetune.output.lock import holding
from shardwise.recipes.finetune.output.metrics import MetricsLog
from shardwise.recipes.finetune.schedule import RateCurve
from shardwise.recipes.finetune.settings import Saving
from shardwise.train.trackers import Trackers
from tests.recipes.runs import (
    DROPOUT,
    STEPS,
    board_steps,
    damage,
    logged,
    make_request,
    run,
    saved_steps,
    unbroken,
    weights,
    with_flags,
)
from tests.recipes.tiny import documents, save_tiny_model, tiny_tokenizer, write_records
from tests.support.turns import extra


@pytest.fixture
def asked(tmp_path):
    return make_request(tmp_path)


def assert_same_run(request, resumed, whole):
    assert resumed["losses"] == whole["losses"]
    for name in ("step", "loss", "lr", "grad_norm", "tokens", "skipped_steps"):
        assert logged(request.out, name) == logged(request.out.with_name("unbroken"), name)
    assert weights(request.out) == weights(request.out.with_name("unbroken"))
    assert board_steps(request.out) == list(range(1, request.steps + 1))


def test_a_run_goes_on_with_another_tensor_size(tmp_path):
    request = make_request(tmp_path, "llama", model_changes={})
    run(with_flags(request, tp=2), 4, stop_at=2)
    run(with_flags(request, stage=1), 3, stop_at=5)
    resumed = run(with_flags(request, tp=2), 2)
    assert resumed["losses"] == pytest.approx(unbroken(request)["losses"], rel=1e-5)
    assert "changes" not in resumed["notes"]


def test_a_run_with_split_rows_and_experts_goes_on_with_one_rank(tmp_path):
    request = make_request(tmp_path, "mixtral", model_changes={"output_router_logits": True})
    run(with_flags(request, sp=2, ep=2), 4, stop_at=2)
    assert all(1 <= load <= 1.5 for load in logged(request.out, "expert_load"))
    run(with_flags(request, ep=3), 3, stop_at=4)
    resumed = run(request)
    assert resumed["losses"] == pytest.approx(unbroken(request)["losses"], rel=1e-5)
    assert "changes" not in resumed["notes"]


COSINE = {"scheduler": {"type": "WarmupCosineLR"}}
# Its rate follows from the one before, and not from the step.
EXPONENTIAL = {"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}
EXPONENTIAL["scheduler"] = {"type": "ExponentialLR", "params": {"gamma": 0.7}}
OVERFLOWING = {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"stage": 0, "micro_batch_size": 2}),
        extra(2, {"stage": 3}),
        extra(4, {"stage": 2, "tp": 2}),
        (2, {"stage": 2, "precision": "bf16", "config": COSINE}),
        extra(2, {"stage": 1, "config": EXPONENTIAL, "lr": None}),
        (2, {"stage": 3, "config": OVERFLOWING}),
        extra(2, {"architecture": "gpt_neox", "model_changes": {"hidden_dropout": 0.3}}),  # its files have other names
        extra(1, {"architecture": "mixtral", "model_changes": {"router_jitter_noise": 0.1}}),
        (1, {"architecture": "bloom", "model_changes": {"hidden_dropout": 0.3}}),  # it cannot pack
    ],
    ids=str,
)
def test_a_run_stopped_twice_equals_an_unbroken_one_bit_for_bit(tmp_path, ranks, options):
    request = make_request(tmp_path, **options)
    run(request, ranks, stop_at=1)
    run(request, ranks, stop_at=5)
    assert not (request.out / "model").exists()
    resumed, whole = run(request, ranks), unbroken(request, ranks)
    assert (resumed["resumed_from"], whole["resumed_from"]) == (5, None)
    assert "Resuming from step 5, in " in resumed["notes"]
    assert "changes" not in resumed["notes"]
    assert (0 < whole["skipped_steps"] < STEPS) == (options.get("config") is OVERFLOWING)
    assert_same_run(request, resumed, whole)


def test_other_ranks_stage_and_micro_batch_get_the_same_batches(tmp_path):
    request = make_request(tmp_path, model_changes={}, config=EXPONENTIAL, lr=None)
    run(request, 2, stop_at=2)
    run(with_flags(request, stage=1, micro_batch_size=1), 3, stop_at=5)
    resumed, whole = run(with_flags(request, stage=0)), unbroken(request)
    assert resumed["losses"] == pytest.approx(whole["losses"], rel=1e-5)
    assert logged(request.out, "tokens") == logged(tmp_path / "unbroken", "tokens")
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model/model.safetensors") for name in ("run", "unbroken"))
    )


def test_a_resume_reads_no_base_weights_and_may_find_its_files_moved(tmp_path, asked):
    run(asked, stop_at=3)
    moved = replace(
        asked, model=str((tmp_path / "base").rename(tmp_path / "b")), data=asked.data.rename(tmp_path / "d")
    )
    with mock.patch.object(StoredWeights, "read_into", side_effect=AssertionError("streamed")):
        assert run(moved)["resumed_from"] == 3
        with pytest.raises(sw.ShardwiseError, match="streamed"):
            unbroken(moved)


def test_a_larger_steps_and_another_rate_take_effect_at_once(asked):
    first = run(asked)
    before = weights(asked.out)
    second = run(replace(with_flags(asked, lr=0.002), steps=12))
    assert second["losses"][:STEPS] == first["losses"]
    assert logged(asked.out, "lr")[STEPS:] == [0.002 * RateCurve().share(step, 12) for step in range(STEPS, 12)]
    assert "changes the learning rate from 0.01 to 0.002; the steps from 8 to 12." in second["notes"]
    assert weights(asked.out) != before


def test_a_changed_optimizer_option_takes_effect(tmp_path):
    request = make_request(tmp_path, config={"optimizer": {"params": {"weight_decay": 0}}})
    run(request, stop_at=STEPS - 1)
    unbroken(request)
    (tmp_path / "ds.json").write_text('{"optimizer": {"params": {"weight_decay": 10}}}')
    assert "optimizer.params.weight_decay from 0 to 10" in run(request)["notes"]
    decayed, plain = (load_file(tmp_path / name / "model/model.safetensors") for name in ("run", "unbroken"))
    ratio = decayed["transformer.wte.weight"].norm() / plain["transformer.wte.weight"].norm()
    assert 0.89 < ratio < 0.91  # one step at a rate of 0.01


def configured(request, config):
    request.data.with_name("other.json").write_text(json.dumps(config))
    return with_flags(request, config=request.data.with_name("other.json"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    request = make_request(tmp_path_factory.mktemp("finished"))
    run(request)
    return request


REFUSED = {
    "seed": (lambda r: replace(r, seed=4), "has --seed 3, and this command has 4. Give --seed 3"),
    "batch": (lambda r: with_flags(r, batch_size=8), "has --batch-size 5, and this command has 8. Give --batch-s"),
    "length": (lambda r: replace(r, seq_len=16), "has --seq-len 24, and this command has 16. Give --seq-len 24"),
    "data": (lambda r: replace(r, data=write_records(r.data.with_name("b"), documents(30)[::-1])), "other tokens"),
    "weights": (lambda r: replace(r, model=str(save_tiny_model(f"{r.model}1", "gpt2", 1, **DROPOUT))), "other weights"),
    "dropout": (lambda r: replace(r, model=str(save_tiny_model(f"{r.model}2", "gpt2"))), "another config"),
    "fewer steps": (lambda r: replace(r, steps=7), "is at step 8, past the 7 asked for. Give --steps 8 or more"),
    "no step left": (lambda r: with_flags(r, lr=0.5), "changing the learning rate from 0.01 to 0.5 would have no eff"),
    "optimizer": (lambda r: configured(r, {"optimizer": {"type": "Lion"}}), 'optimizer.type = "adamw"'),
    "its state": (lambda r: configured(r, {"optimizer": {"params": {"amsgrad": True}}}), "optimizer.params.amsgrad"),
}


@pytest.mark.parametrize("change", REFUSED)
def test_what_would_be_another_run_is_refused_by_name_before_any_rank_starts(finished, tmp_path, change):
    make, words = REFUSED[change]
    with pytest.raises(ConfigError, match="choose another --out") as caught:
        make(finished).prepare(1, tmp_path, ignore)
    assert words in str(caught.value)


def test_a_run_that_began_in_the_folder_meanwhile_is_refused_too(asked):
    job = replace(asked, seed=4).prepare(1, asked.data.parent, ignore)
    run(asked, stop_at=2)
    with pytest.raises(ConfigError, match="has --seed 3"):
        job(ignore)
    assert logged(asked.out, "step") == [1, 2]


def test_a_finished_run_trains_nothing_and_mends_its_model(asked):
    tiny_tokenizer(chat_template={"default": "a", "tool_use": "b"}).save_pretrained(asked.model)
    first, folder = run(asked), asked.out / "model"

    def contents():
        return {path: path.read_bytes() for path in (*folder.rglob("*.*"), asked.out / "metrics.jsonl")}

    files = contents()
    assert folder / "additional_chat_templates/tool_use.jinja" in files
    written_at = (folder / "model.safetensors").stat().st_mtime_ns
    again = run(asked)
    assert (again["losses"], again["resumed_from"]) == (first["losses"], STEPS)
    assert "already done its 8 steps" in again["notes"]
    assert (folder / "model.safetensors").stat().st_mtime_ns == written_at
    for spoil in (
        lambda: shutil.rmtree(folder),
        lambda: (folder / "tokenizer.json").unlink(),
        lambda: (folder / "model.safetensors").write_bytes(files[folder / "model.safetensors"][:-9]),
    ):
        spoil()
        run(asked)
        assert contents() == files
    assert board_steps(asked.out) == list(range(1, STEPS + 1))


def test_a_model_that_the_run_did_not_write_is_never_replaced(asked):
    folder, longer = asked.out / "model", replace(asked, steps=9)
    run(asked, stop_at=2)
    job = asked.prepare(1, asked.data.parent, ignore)

    def intrude(event):
        if event == Progress("Saving a checkpoint"):
            save_tiny_model(folder, seed=1)

    with pytest.raises(ConfigError, match="is not from this run"):
        job(intrude)
    assert weights(asked.out) == (save_tiny_model(asked.out / "copy", seed=1) / "model.safetensors").read_bytes()
    shutil.rmtree(folder)
    run(asked)
    (folder / "README.md").write_text("mine")
    run(longer)
    assert (folder / "README.md").read_text() == "mine"
    save_file({"mine": torch.ones(1)}, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"model\.safetensors is not the file that this run wrote"):
        run(longer)
    shutil.rmtree(asked.out / "checkpoints")
    with pytest.raises(ConfigError, match="has no checkpoint to go on from"):
        run(longer)


def test_saves_are_periodic_and_the_newest_are_kept(asked):
    with mock.patch.object(saving.Save, "start", autospec=True, side_effect=saving.Save.start) as in_background:
        run(replace(asked, saving=Saving(every=3, keep=9)))
    assert (saved_steps(asked.out), in_background.call_count) == ([3, 6, 8], 2)
    run(replace(asked, steps=13, saving=Saving(every=3, keep=3)))
    assert saved_steps(asked.out) == [9, 12, 13]


def test_by_default_saves_go_by_the_clock(asked, monkeypatch):
    run(replace(asked, saving=Saving(keep=9)))
    assert saved_steps(asked.out) == [STEPS]
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    run(replace(asked, steps=11, saving=Saving(keep=9)))
    assert saved_steps(asked.out) == [8, 9, 10, 11]


@pytest.mark.parametrize(("file", "ranks"), [("*.safetensors", 2), ("manifest.json", 1), extra("manifest.json", 2)])
def test_a_damaged_checkpoint_is_passed_over_and_its_steps_are_done_again(asked, file, ranks):
    request = replace(asked, saving=Saving(every=3))
    run(request, ranks, stop_at=5)
    damage(request.out, 5, file)
    resumed = run(request, ranks)
    assert resumed["resumed_from"] == 3
    assert resumed["notes"].count("is damaged") == 1
    assert_same_run(request, resumed, unbroken(request, ranks))


@pytest.mark.parametrize("file", ["*.safetensors", "manifest.json"])
def test_with_no_sound_checkpoint_the_run_does_not_start_again_unasked(asked, file):
    run(asked, stop_at=2)
    damage(asked.out, 2, file)
    with pytest.raises(ConfigError, match=r"is damaged.*To start again, remove"):
        run(asked)
    assert logged(asked.out, "step") == [1, 2]


def test_a_scripts_checkpoint_is_not_taken_for_the_runs(asked):
    sw.initialize(model=torch.nn.Linear(2, 2), config={"train_batch_size": 1})[0].save_checkpoint(
        asked.out / "checkpoints"
    )
    with pytest.raises(ConfigError, match="was not saved by `shardwise train`"):
        run(asked)


def test_a_failed_background_save_ends_the_run_and_is_told_once(asked):
    run(asked, stop_at=1)
    job, notes = replace(asked, saving=Saving(every=2)).prepare(1, asked.data.parent, ignore), []
    full = mock.patch.object(saving, "write_tensors", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, warnings_as_notes(notes.append), pytest.raises(CheckpointError, match="No space left"):
        job(ignore)
    assert (notes, saved_steps(asked.out)) == ([], [1])
    assert logged(asked.out, "step")[-1] <= 4


def test_a_second_command_in_the_folder_is_refused_and_touches_nothing(asked, monkeypatch):
    monkeypatch.setattr("shardwise.recipes.finetune.output.lock._PATIENCE_SECONDS", 0)
    job, refusals = asked.prepare(1, asked.data.parent, ignore), []

    def start_another(event):
        if isinstance(event, Progress) and event.done == 4:
            for second in (lambda: asked.prepare(1, asked.data.parent, ignore), lambda: job(ignore)):
                with pytest.raises(ConfigError, match="another `shardwise train` is running") as caught:
                    second()
                refusals.append(caught.value)

    job(start_another)
    assert (len(refusals), logged(asked.out, "step")) == (2, list(range(1, STEPS + 1)))


def test_on_a_file_system_without_locks_the_later_command_takes_the_folder(tmp_path, caplog):
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "No locks")), holding(tmp_path) as first:
        assert "cannot be locked" in caplog.text
        first.check()
        with holding(tmp_path) as second:
            assert (first.is_lost(), second.is_lost()) == (True, False)


def test_lost_metrics_leave_gaps_and_a_warning(asked):
    run(asked, stop_at=3)
    (asked.out / "metrics.jsonl").unlink()
    result = run(asked)
    assert [math.isnan(loss) for loss in result["losses"]] == [True] * 3 + [False] * 5
    assert "has lost 3 of the earlier steps" in result["notes"]


@pytest.mark.parametrize("done", [0, 2, 3])
def test_the_record_goes_on_from_a_torn_end(tmp_path, done):
    log = MetricsLog(tmp_path, 0, Trackers([], tmp_path, "", {}, 0))
    for step in range(1, 5):
        log.write(step, {"loss": math.inf if step == 1 else step})
    log.close()
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-5])
    log = MetricsLog(tmp_path, done, Trackers([], tmp_path, "", {}, done))
    for step in range(done + 1, 6):
        log.write(step, {"loss": -step})
    log.close()
    assert logged(tmp_path, "loss") == [None, 2, 3][:done] + [-step for step in range(done + 1, 6)]


def test_a_run_and_its_checkpoints_are_its_model(finished, tmp_path):
    names = [str(finished.out / each) for each in ("model", "", "checkpoints", "checkpoints/global_step8")]
    losses = [EvalRequest(name, finished.data).prepare(1, tmp_path, ignore)(ignore)["loss"] for name in names]
    assert losses == losses[:1] * 4
