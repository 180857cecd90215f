"""One rank of one contender of `step.py`. It runs in shardwise's environment or in the peers'."""

import ctypes
import json
import sys

import torch
import torch.distributed as dist

from benchmarks.harness import report
from benchmarks.training import train_rank


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena _1 _2 _3 mapped _5 _6 in_use _8 _9".split()]  # noqa: SIM905


def allocated():
    (read := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    info = read()
    return info.mapped + info.in_use


def reporting_activations(loss_of):
    """What a forward pass leaves allocated. With a fused loss that includes the head's gradient."""

    def measured(model, tokens):
        before, loss = allocated(), loss_of(model, tokens)
        report(activations=allocated() - before)
        return loss

    return measured


def ulysses_step(job):
    import deepspeed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    model, rank, ranks = train_rank.whole_model(job), dist.get_rank(), dist.get_world_size()
    deepspeed.init_distributed("gloo")
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", ranks, micro_batch_size=1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **train_rank.ADAMW)
    config = train_rank.engine_config(job) | {"sequence_parallel_size": ranks}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]

    def own_loss(engine, tokens):
        places, targets = (
            torch.arange(tokens.shape[1])[None],
            torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100),
        )
        ids, places, targets = (each.chunk(ranks, 1)[rank] for each in (tokens, places, targets))
        logits = engine(input_ids=ids, position_ids=places, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[0], targets[0], reduction="sum") / (tokens.shape[1] - 1)

    def step(tokens):
        engine.backward(loss := reporting_activations(own_loss)(engine, tokens))
        engine.step()
        dist.all_reduce(loss := loss.detach())
        return loss

    return step


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    train_rank.loss_of = reporting_activations(train_rank.loss_of)
    if job.get("rows") == "cut":
        train_rank.STEPS["deepspeed"] = ulysses_step
    train_rank.main(job)
