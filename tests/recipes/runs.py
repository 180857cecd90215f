"""Runs of `train` in this process or on reused ranks, and what they leave in their folders."""

import json
from dataclasses import replace

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardwise.comm import get_mesh
from shardwise.launch.events import Note, ignore
from shardwise.launch.notes import warnings_as_notes
from shardwise.launch.stopping import Interrupted, stop_request
from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.settings import Flags
from tests.recipes.tiny import documents, save_tiny_model, write_records
from tests.support.ranks import run_ranks

DROPOUT = {"resid_pdrop": 0.3, "embd_pdrop": 0.1, "attn_pdrop": 0.1}  # for GPT-2
STEPS = 8


def make_request(folder, architecture="gpt2", config=None, model_changes=DROPOUT, **flags):
    if config:
        (folder / "ds.json").write_text(json.dumps(config))
    return TrainRequest(
        str(save_tiny_model(folder / "base", architecture, **model_changes)),
        write_records(folder / "a.jsonl", documents(30)),  # so few that the run takes several passes
        folder / "run",
        Flags(folder / "ds.json" if config else None, **{"batch_size": 5, "lr": 0.01, **flags}),
        STEPS,
        seq_len=24,
        seed=3,
    )


def with_flags(request, **flags):
    return replace(request, flags=replace(request.flags, **flags))


def run_job(job, stop_at):
    """As the step before `stop_at` ends, the last rank alone gets a request to stop."""
    notes, mesh = [], get_mesh()

    def report(event):
        if isinstance(event, Note):
            notes.append(event.text)
        elif (event.stage, event.done + 1, mesh.rank) == ("Training", stop_at, mesh.world_size - 1):
            stop_request.ask(15)

    try:
        with warnings_as_notes(report):
            return job(report) | {"notes": "\n".join(notes)}
    except Interrupted as stop:
        return str(stop)
    finally:
        stop_request.clear()


def run(request, ranks=1, stop_at=None):
    job = request.prepare(ranks, request.data.parent, ignore)
    results = [run_job(job, stop_at)] if ranks == 1 else run_ranks(ranks, run_job, job, stop_at)
    if stop_at:
        assert all(f"SIGTERM after step {stop_at} of {request.steps}," in result for result in results)
    return results[0]


def unbroken(request, ranks=1):
    return run(replace(request, out=request.out.with_name("unbroken")), ranks)


def logged(out, name):
    return [json.loads(line)[name] for line in (out / "metrics.jsonl").read_text().splitlines()]


def board_steps(out):
    """As the files have them: TensorBoard's own purging would hide duplicates."""
    events = EventAccumulator(str(out / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False)
    return sorted(point.step for point in events.Reload().Scalars("train/loss"))


def weights(out):
    return (out / "model/model.safetensors").read_bytes()


def saved_steps(out):
    tags = out.glob("checkpoints/*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("global_step")) for path in tags)


def damage(out, step, pattern="*.safetensors"):
    path = max(out.glob(f"checkpoints/global_step{step}/{pattern}"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
