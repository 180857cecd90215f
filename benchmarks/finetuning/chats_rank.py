"""One rank of one contender of `chats.py`. It runs in shardwise's environment or in the peers'."""

import ctypes
import gc
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import report

LR = 1e-9  # so that an epoch's loss does not depend on how it was packed, and the contenders' can be compared
EPOCHS = 3  # to warm up and compile, to time, and for the memory, of which one step is enough


class Clock:
    def __init__(self, steps_an_epoch):
        self.steps, self.times, self.sums = steps_an_epoch, [], []

    def step_ended(self, loss, targets):
        self.sums.append((loss * targets, targets))
        self.times.append(time.perf_counter())
        if len(self.times) == 1:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # nobody is charged for what loading and compiling left behind
        if len(self.times) == 2 * self.steps:
            total, targets = map(sum, zip(*self.sums[self.steps :], strict=True))
            seconds = self.times[-1] - self.times[self.steps - 1]
            report(seconds=seconds, targets=targets, loss=total / targets, steps=self.steps, sampling=True)
        if len(self.times) == 2 * self.steps + 1:
            report(sampling=False)
            dist.barrier()
            os._exit(0)


def ours(job, scratch):
    from shardwise.comm import init_distributed
    from shardwise.data.batches import batch_rows
    from shardwise.data.marks import count_targets
    from shardwise.launch.events import Progress, ignore
    from shardwise.recipes.finetune import loop
    from shardwise.recipes.finetune.chat_flags import ChatFlags
    from shardwise.recipes.finetune.request import TrainRequest
    from shardwise.recipes.finetune.settings import Flags
    from shardwise.recipes.finetune.training_data import DataFlags

    init_distributed()
    ranks, reading = dist.get_world_size(), DataFlags(chat=ChatFlags(job["template"]))
    flags = Flags(batch_size=ranks, lr=LR, compile=job["compile"] or None)
    request = TrainRequest(
        job["model"], job["data"], Path(job["out"]), flags, None, job["tokens"], 0, None, EPOCHS, reading, report_to=()
    )
    run = request.prepare(ranks, scratch, ignore)
    rows, clock = run.tokens.open(), Clock(-(-run.tokens.rows // ranks))

    # Each epoch has the order of the first, so that the timed one brings no rank a new shape to compile.
    loop.batch_rows = order = lambda step, *others: batch_rows(step % clock.steps, *others)

    def watch(event):
        if isinstance(event, Progress) and event.loss is not None:
            clock.step_ended(event.loss, count_targets(rows[order(event.done - 1, ranks, len(rows), 0)]))

    run(watch)


def trl(job, scratch):
    from accelerate import DistributedType, PartialState
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    if "zero" in job:  # or accelerate takes each CPU rank for a job of its own
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    batches = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    zero = (
        batches | {"zero_optimization": job["zero"], "zero_allow_untested_optimizer": True} if "zero" in job else None
    )
    config = SFTConfig(
        str(scratch),
        **{"per_device_train_batch_size": 1, "max_length": job["tokens"], "packing": True, "assistant_only_loss": True},
        **{"learning_rate": LR, "num_train_epochs": EPOCHS, "optim": "adamw_torch_fused", "logging_steps": 1},
        **{"bf16": False, "use_cpu": not zero, "ddp_backend": "gloo", "gradient_checkpointing": False},
        **{"save_strategy": "no", "report_to": [], "deepspeed": zero, "train_sampling_strategy": "sequential"},
    )
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    for block in model.base_model.layers if job["compile"] else ():
        block.forward = torch.compile(block.forward)
    tokenizer = AutoTokenizer.from_pretrained(job["model"], chat_template=Path(job["template"]).read_text())
    chats = Dataset.from_list([json.loads(line) for line in Path(job["data"]).read_text().splitlines()])

    class Counting(SFTTrainer):
        def training_step(self, model, inputs, num_items_in_batch):
            self.targets = int(num_items_in_batch)
            return super().training_step(model, inputs, num_items_in_batch)

    if job.get("own_loss"):  # TRL's chunked one is made for GPUs
        model.loss_function = torch.compile(model.loss_function) if job["compile"] else model.loss_function
        Counting.compute_loss = Trainer.compute_loss

    class Watch(TrainerCallback):
        def on_log(self, *_, logs, **__):
            clock.step_ended(logs["loss"], trainer.targets)

    trainer = Counting(model, config, None, chats, None, tokenizer, callbacks=[Watch()])
    if not zero:  # accelerate sets FSDP2 up only for GPUs
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.base_model.layers, model):
            fully_shard(module, mesh=mesh)
        trainer.accelerator.prepare_model = lambda model, **_: model
    clock = Clock(-(-len(trainer.train_dataset) // dist.get_world_size()))
    trainer.train()


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    (ours if asked["library"] == "shardwise" else trl)(asked, Path(tempfile.mkdtemp(dir=Path(asked["out"]).parent)))
