"""A user's script that resumes from its last checkpoint. Its config gives a rank's batch, and no global one."""

import json
import os
import time
from pathlib import Path

import shardwise as sw
from tests.support import models

STEPS, ROWS, PAUSE_AT = 6, 12, 3
BATCHES = models.batches(models.vector_batch, STEPS, ROWS)
OPTIONS = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}

if __name__ == "__main__":
    config = {
        "train_micro_batch_size_per_gpu": int(os.environ["MICRO_BATCH"]),
        "optimizer": {"type": "AdamW", "params": OPTIONS},
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3, "mics_shard_size": int(os.environ.get("SHARD_SIZE", "-1"))},
    }
    engine, *_ = sw.initialize(model=models.seeded(models.MLP), config=config)
    engine.load_checkpoint("run")
    began_at, turns = engine.global_steps, engine.gradient_accumulation_steps()
    while (step := engine.global_steps) < STEPS:
        while step == PAUSE_AT and not began_at and not Path("go").exists():
            Path("paused").touch()
            time.sleep(0.05)
        for turn in range(turns):
            start = (turn * engine.data_size + engine.data_rank) * config["train_micro_batch_size_per_gpu"]
            rows = slice(start, start + config["train_micro_batch_size_per_gpu"])
            engine.backward(engine(**{name: values[rows] for name, values in BATCHES[step].items()}))
            engine.step()
        if engine.global_steps % 2 == 0:
            engine.save_checkpoint("run")
    weights = {name: sw.utils.safe_get_full_fp32_param(p).tolist() for name, p in engine.module.named_parameters()}
    if engine.global_rank == 0:
        Path("result").write_text(json.dumps({"began_at": began_at, "ranks": engine.world_size, "weights": weights}))
