"""A loop of accelerate's.

shardwise as-deepspeed accelerate launch --use_deepspeed --zero_stage 3 --gradient_clipping 1 --num_processes 2 \\
    with_accelerate.py MODEL TEXT OUT
"""

import torch
from accelerate import Accelerator
from rows import parse, record, token_rows
from transformers import AutoModelForCausalLM

options, accelerator = parse(), Accelerator()
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, eps=1e-4, fused=True)
loader = torch.utils.data.DataLoader(token_rows(options), options.batch // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if options.resume:
    accelerator.load_state(f"{options.out}/state")

for step, rows in enumerate(accelerator.skip_first_batches(loader, options.resume), options.resume + 1):
    with accelerator.accumulate(model):
        accelerator.backward(loss := model(input_ids=rows, labels=rows, use_cache=False).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    loss = accelerator.reduce(loss.detach(), "mean")
    if accelerator.is_main_process:
        record(options, step, loss)
    if step == options.save_at:
        accelerator.save_state(f"{options.out}/state")
