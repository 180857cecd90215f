"""What a stage-3 step of an 8B model on 64 ranks asks of a GPU, for shardwise and for FSDP2, counted and not timed.

    python -m benchmarks.training.device_work [--tokens 4096]

The first rank runs on fake tensors and torch's fake process group. Each contender is counted beside the plain model's
own passes, so that what is left is the moving of weights and gradients, and the update.
"""

import argparse
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import print_table
from benchmarks.training.train_rank import ADAMW, CLIPPING
from shardwise.comm.transports.base import Alone
from shardwise.comm.transports.process_group import Bucketed
from shardwise.materialize import OnDevice
from shardwise.train import initialize

LAYERS = 32
LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
aten = torch.ops.aten
FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.set_}
FREE |= {aten._unsafe_view, aten.lift_fresh, aten.record_stream}


def on_device(value):
    return isinstance(value, FakeTensor) or (isinstance(value, torch.Tensor) and value.is_meta)


class Counting(TorchDispatchMode):
    """An operation is a call that would launch work on the device. A read makes the host wait for it."""

    def __init__(self, ranks):
        super().__init__()
        self.counts, self.ranks = Counter(), ranks

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter, FakeTensor) for kind in types):
            return NotImplemented  # a tensor subclass first turns it into plain calls
        kwargs, kind = kwargs or {}, func.overloadpacket
        given = [each for each in tree_leaves((args, kwargs)) if on_device(each)]
        if given and kind is aten._local_scalar_dense:
            self.counts["reads"] += 1
            return True if args[0].dtype == torch.bool else 1
        if given and given[0].is_meta and kind is aten._to_copy and kwargs.get("device") == torch.device("cpu"):
            self.counts["reads"] += 1
            return torch.full(args[0].shape, self.ranks, dtype=args[0].dtype)  # as if each rank had given 1
        result = func(*args, **kwargs)
        made = [each for each in tree_leaves(result) if on_device(each)]
        if (given or made) and not func.is_view and kind not in FREE and func.namespace not in ("prim", "profiler"):
            self.counts["operations"] += 1
            self.counts["bytes"] += sum(each.nbytes for each in {id(each): each for each in given + made}.values())
        return result


def build(layers, device):
    with torch.device(device):
        return LlamaForCausalLM(LlamaConfig(**LLAMA_8B, num_hidden_layers=layers)).train()


def plain(layers, device):
    model = build(layers, device).bfloat16()
    return model, torch.Tensor.backward, model.zero_grad


def fsdp2(layers, device):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    with unset_fake_temporarily():
        mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    model = build(layers, device)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def update():
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return model, torch.Tensor.backward, update


class Unanimous(Alone):
    """The host exchange, in which every rank says what this one does."""

    def __init__(self, size):
        self.rank, self.size = 0, size

    def exchange(self, *values):
        return [list(values)] * self.size

    def stack(self, tensor):
        return tensor.expand(self.size, *tensor.shape).contiguous()


def connect(groups, device, peers, _):
    if device.type != "meta":
        return Unanimous(len(groups[0]))
    return Bucketed(dist.new_group(groups[0]), peers, device)


def first_rank_on_meta():
    peers = SimpleNamespace(watching=nullcontext, host_of=lambda rank: 0, waiting=nullcontext())
    peers.check_unbroken = peers.give_up = lambda *_: None
    stand_ins = {"connect": connect, "choose_device": lambda: torch.device("meta"), "Peers": lambda *_: peers}
    return patch.multiple("shardwise.comm.mesh", **stand_ins)


def shardwise(layers, device):
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    config["optimizer"] = {"type": "AdamW", "params": ADAMW}
    with OnDevice(torch.float32):
        model = build(layers, device)
    with first_rank_on_meta():
        engine = initialize(model, config, blank=True)[0]
    return engine, engine.backward, engine.step


def count(make, layers, device, options):
    """Of the passes and of the update, in the third step. FSDP2 refuses the meta device, and gets fake CPU tensors."""
    with FakeTensorMode(allow_non_fake_inputs=True) if device == "cpu" else nullcontext():
        model, backward, update = make(layers, device)
        tokens = torch.zeros(1, options.tokens, dtype=torch.long, device=device)
        for _ in range(3):
            with Counting(options.ranks) as passes:
                backward(model(input_ids=tokens, labels=tokens, use_cache=False).loss)
            with Counting(options.ranks) as updating:
                update()
    return passes.counts, updating.counts


def measure(make, device, options):
    beyond = {}
    for layers in 2, LAYERS:
        (passes, update), (own, _) = (count(each, layers, device, options) for each in (make, plain))
        beyond[layers] = {key: passes[key] - own[key] for key in ("operations", "bytes", "reads")}
    per_block = (beyond[LAYERS]["operations"] - beyond[2]["operations"]) / (LAYERS - 2)
    passes = beyond[LAYERS]
    sizes = (f"{each['bytes'] / 1e9:,.1f}" for each in (passes, update))
    return f"{per_block:g}", passes["operations"], update["operations"], *sizes, passes["reads"] + update["reads"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=4096, help="for each rank")
    options = parser.parse_args()
    dist.init_process_group("cpu:fake,meta:fake", rank=0, world_size=options.ranks, store=FakeStore())
    with (
        patch("torch.is_autocast_enabled", lambda *_: False),  # it does not know the meta device
        patch("shardwise.torch_internals.dispatch_modes_off", nullcontext),  # or the engine would hide its own work
    ):
        rows = [("shardwise", *measure(shardwise, "meta", options))]
    rows.append(("FSDP2", *measure(fsdp2, "cpu", options)))
    header = "Operations for each block", "In the passes", "In the update", "GB in the passes", "In the update"
    print_table(("Beyond the model's own", *header, "Host reads"), rows)


if __name__ == "__main__":
    main()
