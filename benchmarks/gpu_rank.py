"""One rank of one contender of `gpu.py`. It runs in shardwise's environment or in the peers'."""

import json
import os
import statistics
import sys
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from benchmarks.harness import report
from benchmarks.training.train_rank import ADAMW, engine_config, engine_step, fsdp2_step, loss_of, whole_model

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
WARM_UP, PROMPT, NEW_TOKENS = 2, 32, 128


def text(job, *shape):
    """The bytes of the Python reference, which comes with the interpreter."""
    tokens = torch.tensor(list("\n".join(topics.values()).encode()))
    return tokens[torch.arange(torch.Size(shape).numel()) % len(tokens)].view(shape).to(DEVICE)


def timed(call, inputs):
    """The results, and the median seconds after the warm-up."""
    results, seconds = [], []
    for given in inputs:
        dist.barrier()
        torch.get_device_module(DEVICE.type).synchronize()
        start = time.perf_counter()
        results.append(call(given))
        torch.get_device_module(DEVICE.type).synchronize()
        seconds.append(time.perf_counter() - start)
    return results, statistics.median(seconds[WARM_UP:])


def training_step(job):
    model = whole_model(job)
    if job["library"] == "fsdp2":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.init_device_mesh(DEVICE.type, (dist.get_world_size(),))
        for module in (*model.base_model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        return fsdp2_step(model, torch.optim.AdamW(model.parameters(), fused=True, **ADAMW))
    config = engine_config(job) | {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": ADAMW}}
    return engine_step(__import__(job["library"]).initialize(model=model, config=config)[0])


def training(job):
    batches = text(job, WARM_UP + job["steps"], dist.get_world_size(), 1, job["tokens"])[:, dist.get_rank()]
    step = training_step(job)
    losses, seconds = timed(lambda tokens: step(tokens).detach(), batches)
    return [loss.item() for loss in losses], dist.get_world_size() * job["tokens"] / seconds


def decoding(job):
    options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    if job["library"] == "transformers":
        model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.bfloat16).to(DEVICE)
        options |= {"cache_implementation": "static"} if ON_GPU else {}  # with which it compiles the step
    else:
        import shardwise

        model = shardwise.init_inference(job["model"], dtype=job["dtype"], enable_cuda_graph=ON_GPU)
    with torch.no_grad():
        loss = loss_of(model, text(job, 1, 2 * NEW_TOKENS)).item()
    _, seconds = timed(lambda prompt: model.generate(prompt, **options), text(job, WARM_UP + job["steps"], 1, PROMPT))
    return [loss], NEW_TOKENS / seconds


def main(job):
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    losses, rate = {"training": training, "decoding": decoding}[job["task"]](job)
    report(losses=losses, rate=rate, device_bytes=torch.cuda.max_memory_allocated() if ON_GPU else 0)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
