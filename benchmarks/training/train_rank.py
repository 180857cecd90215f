"""One rank of one contender of `train.py`. It runs in shardwise's environment or in the peers'."""

import ctypes
import functools
import gc
import json
import sys
import time

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_outputs import CausalLMOutput

from benchmarks.harness import report

ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
CLIPPING = 1.0


def engine_config(job):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": CLIPPING, "zero_optimization": job["zero"]}
    return config | ({"shardwise": job["keys"]} if "keys" in job else {}) | job.get("config", {})


def whole_model(job):
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).train()
    if job.get("checkpointing"):
        model.activation_checkpointing_enable({"use_reentrant": False})
    if job.get("compile"):
        for block in model.base_model.layers:
            block.forward = torch.compile(block.forward)
        model.loss_function = torch.compile(model.loss_function)
    if job.get("chunked_loss"):
        model.forward = functools.partial(with_chunked_loss, model)
    return model


def with_chunked_loss(model, input_ids, labels, **options):
    """A peer gets our own, which makes the gradients in the same pass."""
    from shardwise.nn.fused_loss import LogitRule, head_cross_entropy

    hidden, targets = model.base_model(input_ids, **options)[0][:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    rule = LogitRule(len(model.lm_head.weight))
    return CausalLMOutput(head_cross_entropy(hidden, model.lm_head.weight, None, targets, rule, 1 / len(targets)))


def loss_of(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def engine_step(engine):
    def step(tokens):
        loss = loss_of(engine, tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def build_shardwise(job):
    import shardwise as sw

    with sw.OnDevice(dtype=torch.float32):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job["model"], **job.get("resize", {})))
    config = engine_config(job) | {"optimizer": {"type": "AdamW", "params": ADAMW}}
    report(parameters=sum(param.numel() for param in model.parameters()))
    return sw.initialize(model=model, config=config, weights=None if "resize" in job else job["model"])[0]


def build_deepspeed(job):
    import deepspeed

    model, config = whole_model(job), engine_config(job)
    if job.get("own_optimizer"):  # AutoEP replaces the weights, so it must make the optimizer itself
        config["optimizer"] = {"type": "AdamW", "params": ADAMW | {"torch_adam": True, "fused": True}}
    optimizer = None if job.get("own_optimizer") else torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def build_fsdp2(job):
    from torch.distributed.fsdp import fully_shard

    model, mesh = whole_model(job), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.base_model.layers:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)


def fsdp2_step(model, optimizer):
    def step(tokens):
        loss = loss_of(model, tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def compute_only_step(model):
    def step(tokens):
        loss = loss_of(model, tokens)
        loss.backward()
        model.zero_grad()
        return loss

    return step


class Products(TorchDispatchMode):
    """Notes a pass's matrix products and attention, with one set of operands for all calls that are alike."""

    def __init__(self):
        super().__init__()
        self.calls, self.operands = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, is_product = func(*args, **(kwargs or {})), func is torch.ops.aten.mm.default
        if is_product or "scaled_dot_product" in func.__name__:
            key = func, *((each.shape, each.stride()) for each in args if isinstance(each, torch.Tensor))
            call = functools.partial(torch.mm, out=torch.empty_like(result)) if is_product else func
            self.calls.append(self.operands.setdefault(key, functools.partial(call, *args, **(kwargs or {}))))
        return result


def products_only_step(model):
    products = Products()

    def step(tokens):
        if not products.calls:
            with products:
                loss_of(model, tokens).backward()
        with torch.no_grad():
            for call in products.calls:
                call()
        return torch.zeros(())

    return step


STEPS = {
    "shardwise": lambda job: engine_step(build_shardwise(job)),
    "deepspeed": lambda job: engine_step(build_deepspeed(job)),
    "fsdp2": lambda job: fsdp2_step(*build_fsdp2(job)),
    "compute": lambda job: compute_only_step(whole_model(job)),
    "products": lambda job: products_only_step(whole_model(job)),
}


def rank_batches(job, steps):
    needed = steps * dist.get_world_size() * job["tokens"]
    with open(job["data"], encoding="utf-8") as file:
        tokens = AutoTokenizer.from_pretrained(job["model"])(file.read(10 * needed)).input_ids
    batches = torch.tensor(tokens[:needed]).view(steps, -1, 1, job["tokens"])[
        :, 0 if "rows" in job else dist.get_rank()
    ]
    return batches % job["resize"]["vocab_size"] if "resize" in job else batches


def main(job):
    dist.init_process_group("gloo")
    batches = rank_batches(job, job["warm_up"] + job["steps"] + 1)
    step = STEPS[job["library"]](job)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # nobody is charged for what loading left behind
    losses, seconds = [], []
    for index, tokens in enumerate(batches, 1):
        if index == len(batches):
            report(sampling=True)
            time.sleep(0.2)
        dist.barrier()
        start = time.perf_counter()
        losses.append(step(tokens).item())
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    report(sampling=False, losses=losses, seconds=seconds[job["warm_up"] : -1])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
