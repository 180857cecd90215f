"""Trains a tiny model with each DeepSpeed config in a folder, and lists those that are refused.

    python -m benchmarks.migration.public_configs FOLDER

`"auto"` is filled as Trainer would. Batch and tensor sizes are fitted to two ranks.
"""

import contextlib
import json
import logging
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import report, run_job

AUTO = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0, "warmup_min_lr": 0, "warmup_max_lr": 1e-3}
AUTO |= {"warmup_num_steps": 2, "total_num_steps": 10}


def filled(block, folder):
    known = {key: AUTO.get(key, value) if value == "auto" else value for key, value in block.items()}
    known |= {key: folder for key in ("nvme_path", "output_path") if known.get(key)}
    return {key: filled(value, folder) if isinstance(value, dict) else value for key, value in known.items()}


def train(path, folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import shardwise as sw
    from shardwise.config import read_config

    config = filled(read_config(path), folder) | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    config.pop("train_batch_size", None)
    if isinstance(size := config.get("tensor_parallel", {}).get("autotp_size"), int):
        config["tensor_parallel"]["autotp_size"] = min(size, 2)
    if config.get("wandb", {}).get("enabled"):
        config["wandb"]["enabled"] = False  # no account is at hand
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    )
    before = model.lm_head.weight.detach().clone()
    optimizer = None if "optimizer" in config else torch.optim.AdamW(model.parameters())
    engine = sw.initialize(model=model, optimizer=optimizer, config=config)[0]
    rows = torch.arange(8)[None]
    while engine.global_steps - engine.skipped_steps < 4 and engine.global_steps < 40:  # a loss scale must first fall
        engine.backward(engine(input_ids=rows, labels=rows).loss)
        engine.step()
    after = sw.utils.safe_get_full_fp32_param(model.lm_head.weight)
    engine.destroy()
    return None if after.isfinite().all() and not after.equal(before.to(model.dtype).float()) else "it did not train"


def rank(folder):
    from shardwise import ShardwiseError

    logging.getLogger("shardwise").setLevel(logging.ERROR)
    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for path in sorted(Path(folder).glob("*.json")):
            try:
                outcomes[path.name] = train(path, scratch)
            except ShardwiseError as error:
                outcomes[path.name] = str(error)
    report(outcomes=outcomes)


if __name__ == "__main__":
    if sys.argv[1].startswith('"'):
        rank(json.loads(sys.argv[1]))
    else:
        found = run_job(sys.executable, __file__, str(Path(sys.argv[1]).resolve()), 2)["outcomes"]
        refused = {name: why for name, why in found.items() if why}
        print(*(f"{name}: {why}" for name, why in refused.items()), sep="\n")
        print(f"{len(found) - len(refused)} of {len(found)} configs train.")
