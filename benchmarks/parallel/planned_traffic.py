"""The bytes that `shardwise plan` predicts for Qwen3-235B-A22B on 256 GPUs, beside those that a step hands to NCCL.

    python -m benchmarks.parallel.planned_traffic [--tokens 4096] [--expert-sizes 1 8 128]

The engine's first rank runs on the meta device and torch's fake process group. The experts' load is taken as even.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks.harness import print_table
from benchmarks.training.device_work import Counting, first_rank_on_meta
from shardwise.materialize import OnDevice
from shardwise.train import initialize

SIZES = {"vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 94, "moe_intermediate_size": 1536}
SIZES |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
CONFIG = Qwen3MoeConfig(**SIZES, num_experts=128, num_experts_per_tok=8, max_position_embeddings=40960)
KINDS = {"_allgather_base_": "gathers", "_reduce_scatter_base_": "reductions", "alltoall_base_": "experts"}


class Sending(Counting):
    """What a ring sends: all but this rank's own part."""

    def __init__(self, ranks):
        super().__init__(ranks)
        self.sent = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (kind := KINDS.get(func.overloadpacket.__name__)) == "experts":
            self.sent[kind] += sum(args[4][1:])
        elif kind is not None:
            self.sent[kind] += abs(args[0].nbytes - args[1].nbytes)
        return super().__torch_dispatch__(func, types, args, kwargs)


def planned(folder, size, options):
    flags = {"ranks": options.ranks, "seq-len": options.tokens, "batch-size": options.ranks, "ep": size}
    flags |= {"memory": "9000GB", "device": "cuda", "stage": 3, "tp": 1, "sp": 1, "recompute": "full"}
    command = [sys.executable, "-m", "shardwise", "plan", folder, "--json", *(f"--{k}={v}" for k, v in flags.items())]
    choices = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["choices"]
    plain = (each for each in choices if each["offload_optimizer"] == "none" and each["shard_size"] == options.ranks)
    return next(plain)["traffic_bytes"]


def counted(size, options):
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    config |= {"optimizer": {"type": "SGD"}, "shardwise": {"recompute": "full"}}
    config["expert_parallel"] = {"enabled": True, "autoep_size": size}
    with OnDevice(torch.float32):
        model = Qwen3MoeForCausalLM(CONFIG).train()
    with first_rank_on_meta():
        engine = initialize(model, config, blank=True)[0]
    tokens = torch.zeros(1, options.tokens, dtype=torch.long, device="meta")
    with Sending(options.ranks) as sending:
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    return sending.sent


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=4096, help="for each rank")
    parser.add_argument("--expert-sizes", type=int, nargs="+", default=[1, 8, 128])
    options, rows = parser.parse_args(), []
    dist.init_process_group("cpu:fake,meta:fake", rank=0, world_size=options.ranks, store=FakeStore())
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("torch.is_autocast_enabled", lambda *_: False),  # it does not know the meta device
        patch("shardwise.torch_internals.dispatch_modes_off", nullcontext),  # or the engine would hide its own work
    ):
        CONFIG.save_pretrained(folder)
        for size in options.expert_sizes:
            pair = planned(folder, size, options), counted(size, options)
            rows.append((size, *("; ".join(f"{each[kind] / 1e9:,.1f}" for each in pair) for kind in KINDS.values())))
    print_table(("Expert size", *(f"GB of {kind}: planned; counted" for kind in KINDS.values())), rows)


if __name__ == "__main__":
    main()
