"""The flags and the data that these scripts share. They are written for DeepSpeed, and know nothing of shardwise."""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer


def parse(**more):
    parser = argparse.ArgumentParser()
    for name in ("model", "text", "out"):
        parser.add_argument(name)
    defaults = {"stage": 3, "steps": 4, "batch": 4, "tokens": 64, "lr": 1e-4, "resume": 0, "save_at": 2}
    for name, default in (defaults | more).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    return parser.parse_known_args()[0]


def token_rows(options):
    count = options.steps * options.batch * options.tokens
    ids = AutoTokenizer.from_pretrained(options.model)(Path(options.text).read_text("utf-8")[: 10 * count]).input_ids
    return torch.tensor(ids[:count]).view(-1, options.tokens)


def record(options, step, loss):
    Path(options.out).mkdir(parents=True, exist_ok=True)
    with Path(options.out, "losses.jsonl").open("a") as file:
        print(json.dumps({"step": step, "loss": float(loss), "time": time.time()}), file=file)
