"""Trains up to a step and saves. Run again, it goes on, with any number of ranks, stage and tensor-parallel size.

torchrun --nproc-per-node 2 examples/resume.py HuggingFaceTB/SmolLM2-135M notes.txt run --steps 5 --tp 2
torchrun --nproc-per-node 3 examples/resume.py HuggingFaceTB/SmolLM2-135M notes.txt run --steps 10 --stage 2
"""

import argparse

import torch
from text_rows import text_rows
from transformers import AutoConfig, AutoModelForCausalLM

import shardwise as sw

parser = argparse.ArgumentParser(description=__doc__)
for name in ("model", "text", "out"):
    parser.add_argument(name)
for name, default in (("--steps", 10), ("--stage", 3), ("--tp", 1)):
    parser.add_argument(name, type=int, default=default)
options = parser.parse_args()

with sw.OnDevice(torch.float32):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
config = {
    "train_batch_size": 6,  # of all ranks together, so that the run does not depend on their number
    "dataloader_drop_last": True,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "zero_optimization": {"stage": options.stage},
    "tensor_parallel": {"autotp_size": options.tp},
}
rows = text_rows(options.model, options.text)
engine, _, loader, _ = sw.initialize(model=model, config=config, weights=options.model, training_data=rows)
engine.load_checkpoint(options.out)  # if there is one; it also has the loader's place in the data

batches = sw.utils.RepeatingLoader(loader)
while engine.global_steps < options.steps:
    loss = engine(**{key: value.to(engine.device) for key, value in next(batches).items()}).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {engine.global_steps}: gradient norm {engine.get_global_grad_norm():.4f}")

engine.save_checkpoint(options.out)
engine.export(f"{options.out}/model")
