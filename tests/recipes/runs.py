"""What a run has left in its folder."""

import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

DROPOUT = {"resid_pdrop": 0.3, "embd_pdrop": 0.1, "attn_pdrop": 0.1}  # for GPT-2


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
