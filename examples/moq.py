"""Fine-tunes while the blocks' weights fall from 8 bits to 4 (MoQ), exports exactly those weights, and runs them.

python examples/moq.py HuggingFaceTB/SmolLM2-135M notes.txt packed
"""

import sys

import torch
from text_rows import text_rows
from transformers import AutoModelForCausalLM

import shardwise as sw

name, text, out = sys.argv[1:]
# The width falls by one after the period, which then doubles: it reaches 4 bits at the seventh update.
widths = {"start_bits": 8, "target_bits": 4, "quantization_period": 1, "group_size": 32}
config = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-5}},
    "zero_optimization": {"stage": 2},
    "compression_training": {
        "weight_quantization": {
            "shared_parameters": {"enabled": True},
            "different_groups": {"blocks": {"modules": ["self_attn", "mlp"], "params": widths}},
        }
    },
}
model, rows = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train(), text_rows(name, text)
engine, _, loader, _ = sw.initialize(model=model, config=config, training_data=rows)

batches = sw.utils.RepeatingLoader(loader)
for step in range(1, 13):
    loss = engine(**{key: value.to(engine.device) for key, value in next(batches).items()}).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step}: loss {loss:.3f}, now at {max(engine.quantization_bits().values())} bits")
engine.export(out)

served = sw.init_inference(out)
tokens = rows[0]["input_ids"][None].to(served.device)
loss = served(input_ids=tokens, labels=tokens).loss
if engine.global_rank == 0:
    print(f"the packed model's loss on the first row: {loss:.3f}")
