"""A plan beside the real engine: the tensors that torch's allocator held, and the bytes that the transports got."""

import gc
import json
import os
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from unittest.mock import patch

import numpy as np
import pytest
import torch

from shardwise.data.marks import START, TARGET
from shardwise.layout import SHARDING, TENSOR
from shardwise.recipes.finetune.loop import train_step
from shardwise.recipes.finetune.objective import TrainedModel
from shardwise.recipes.finetune.settings import Flags, resolve_settings
from shardwise.recipes.lora import LoraFlags
from shardwise.recipes.pretrained import Pretrained
from tests.recipes.plan.support import plan
from tests.recipes.tiny import tiny_model
from tests.support.ranks import run_ranks
from tests.train.offload.support import streaming

SIZES = {"hidden_size": 64, "num_hidden_layers": 6}
MODELS = {
    "llama": {"intermediate_size": 176},
    "gpt2": {"attn_pdrop": 0.1, "resid_pdrop": 0.1},
    "gemma2": {"intermediate_size": 176},
    "mixtral": {"num_local_experts": 4},
    "gpt_neox": {"vocab_size": 2000},
}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def watch_traffic(mesh, stack):
    sent = Counter()

    def watch(transport, method, kind, size):
        def counting(first, *rest, real=getattr(transport, method)):  # noqa: B008
            sent[kind] += size(first)
            return real(first, *rest)

        if transport.size > 1:  # there are two, so each sends what the other holds
            stack.enter_context(patch.object(transport, method, counting))

    watch(mesh.everyone, "all_to_all", "tokens", lambda sent: sent.lengths[1 - mesh.rank])
    watch(
        mesh.transport(*SHARDING), "all_gather", "gathers", lambda items: sum(i.chunk * i.whole.itemsize for i in items)
    )
    watch(
        mesh.transport(*SHARDING),
        "reduce_scatter",
        "reductions",
        lambda items: sum(i.chunk * i.dtype.itemsize for i in items),
    )
    # The two float64 numbers by which the ranks compare their losses are no part of a plan.
    watch(
        mesh.transport(TENSOR), "all_reduce", "tensor", lambda tensor: tensor.nbytes * (tensor.dtype != torch.float64)
    )
    return sent


def measure(folder, flags, seq_len, recompute):
    """The peak over two steps, and the second one's traffic."""
    flags = replace(flags, recompute=recompute)
    settings, model = resolve_settings(flags, 2, seq_len, 2), Pretrained.find(str(folder))
    lora = flags.lora.rank and model.check_lora(flags.lora.checked())
    rows = np.full((settings.batch_size, seq_len + 1), 5 | TARGET, np.uint32)
    rows[:, :: seq_len // 2] |= START
    if flags.precision == "fp16":  # a step that overflows makes no moments
        settings.config["fp16"]["initial_scale_power"] = 4
    gc.collect()  # or an earlier test's engine, once freed, would count as less than nothing
    with torch.profiler.profile(profile_memory=True) as profile, ExitStack() as stack:
        engine = model.engine(settings.config, False, lora)
        language_model = TrainedModel(engine.module.train(), engine, engine.device)
        train_step(engine, language_model, rows)
        sent = watch_traffic(engine.zero.mesh, stack)
        train_step(engine, language_model, rows)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))), sent


@pytest.mark.parametrize(
    ("architecture", "flags", "seq_len", "recompute"),
    [
        ("llama", Flags(stage=3, tp=1, batch_size=4), 64, "none"),
        exhaustive("llama", Flags(stage=1, tp=1, batch_size=4, micro_batch_size=1, precision="bf16"), 8, "none"),
        ("gpt2", Flags(stage=2, tp=2, batch_size=4, micro_batch_size=2), 64, "full"),
        exhaustive("llama", Flags(stage=0, tp=1, batch_size=2, precision="fp16"), 16, "none"),
        exhaustive("llama", Flags(stage=3, tp=2, batch_size=4, lora=LoraFlags(rank=4)), 64, "full"),
        exhaustive("llama", Flags(stage=3, tp=1, batch_size=2, lora=LoraFlags(rank=4, base_bits=4)), 32, "none"),
        exhaustive("gpt2", Flags(stage=2, tp=1, batch_size=8, micro_batch_size=2), 64, "none"),
        exhaustive("gemma2", Flags(stage=1, tp=2, batch_size=3), 48, "none"),
        exhaustive("mixtral", Flags(stage=3, tp=1, batch_size=4), 64, "none"),
        ("llama", Flags(stage=3, tp=1, batch_size=4), 64, "selective"),
        ("llama", Flags(stage=2, tp=1, sp=2, batch_size=4), 64, "full"),
        ("mixtral", Flags(stage=3, tp=1, ep=2, batch_size=4), 64, "none"),
        exhaustive("gpt_neox", Flags(stage=2, tp=1, batch_size=2), 32, "full"),
    ],
)
def test_tensors_and_traffic_are_as_planned(architecture, flags, seq_len, recompute, tmp_path):
    tiny_model(architecture, **SIZES, **MODELS[architecture]).save_pretrained(tmp_path)
    given = {name: getattr(flags, name) for name in ("stage", "tp", "batch_size", "micro_batch_size", "precision")}
    given |= {"sp": flags.sp or 1, "ep": flags.ep or 1}
    given |= {"lora_rank": flags.lora.rank, "base_bits": flags.lora.base_bits, "seq_len": seq_len}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]
    arguments.append(f"--recompute={recompute}")
    planned = plan(tmp_path, "--ranks=2", "--memory=9GB", "--device=cpu", *arguments)
    peak, sent = run_ranks(2, measure, tmp_path, flags, seq_len, recompute)[0]

    assert planned["peak_memory_bytes"] - planned["memory_bytes"]["process"] == pytest.approx(peak, rel=0.1)
    traffic = planned["traffic_bytes"]
    assert (traffic["reductions"], traffic["tensor"]) == (sent["reductions"], sent["tensor"])
    # A plan takes the experts' load as even. The hidden states that leave the blocks are gathered, not traded.
    assert bool(sent["tokens"]) == bool(traffic["sequence"] + traffic["experts"])
    if flags.sp:
        assert sent["tokens"] + sent["gathers"] == pytest.approx(traffic["sequence"] + traffic["gathers"], rel=0.01)
        return
    # At stage 3 a unit may still be at hand when it is next needed.
    assert sent["gathers"] == pytest.approx(traffic["gathers"], rel=0.15 if flags.stage == 3 else 0.001)


def bytes_to_and_from_disk(folder, flags):
    """In the second step."""
    settings, moved = resolve_settings(flags, 2, 8, 2), []
    engine = Pretrained.find(str(folder)).engine(settings.config)
    language_model = TrainedModel(engine.module.train(), engine, engine.device)
    rows = np.full((settings.batch_size, 9), 5 | TARGET, np.uint32)
    rows[:, 0] |= START
    train_step(engine, language_model, rows)

    def counting(call):
        return lambda *arguments: moved.append(count := call(*arguments)) or count

    # As for a real model, what is read ahead in vain must be little beside the weights.
    with streaming("disk"), patch.multiple(os, preadv=counting(os.preadv), pwritev=counting(os.pwritev)):
        train_step(engine, language_model, rows)
    return sum(moved)


@pytest.mark.parametrize(
    ("stage", "precision", "weights"),
    [(3, "fp32", "nvme"), exhaustive(3, "bf16", "nvme"), exhaustive(2, "fp32", "none"), exhaustive(0, "bf16", "none")],
)
def test_disk_traffic_is_as_planned(stage, precision, weights, tmp_path):
    tiny_model(hidden_size=256, intermediate_size=512, num_hidden_layers=4).save_pretrained(tmp_path)
    arguments = [f"--stage={stage}", f"--precision={precision}", "--tp=1", "--batch-size=4", "--micro-batch-size=1"]
    planned = plan(tmp_path, "--ranks=2", "--memory=9GB", "--device=cpu", "--no-activation-checkpointing", *arguments)
    (row,) = (
        row for row in planned["choices"] if (row["offload_optimizer"], row["offload_param"]) == ("nvme", weights)
    )
    for key in ("offload_optimizer", "offload_param"):
        planned["config"]["zero_optimization"][key] = {"device": row[key], "nvme_path": str(tmp_path)}
    (tmp_path / "ds.json").write_text(json.dumps(planned["config"]))
    moved = run_ranks(2, bytes_to_and_from_disk, tmp_path, Flags(tmp_path / "ds.json"))[0]
    assert moved == pytest.approx(row["traffic_bytes"]["disk"], rel=0.05)  # tensors are padded to whole blocks
