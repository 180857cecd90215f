"""llm-compressor's GPTQ at 4 bits in symmetric groups of 32. Runs in the peer's Python, for quantized_peers.py.

    python -m benchmarks.quantization.quantized_in_llm_compressor MODEL ROWS.json OUT.safetensors

It writes the values of the blocks' matrices, in float32 and shaped as the model has them.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
WEIGHTS |= {"actorder": "weight", "observer": "mse"}


def with_linear_layers(model):
    """The peer takes no Conv1D. Returns the names of those that were replaced."""
    names = [name for name, module in model.named_modules() if isinstance(module, Conv1D)]
    for name in names:
        old = model.get_submodule(name)
        model.set_submodule(name, new := torch.nn.Linear(*old.weight.shape))
        new.load_state_dict({"weight": old.weight.T, "bias": old.bias})
    return names


def main(name, rows_file, out):
    model, rows = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        json.loads(Path(rows_file).read_text()),
    )
    transposed = with_linear_layers(model)
    recipe = GPTQModifier(config_groups={"blocks": {"targets": ["Linear"], "weights": WEIGHTS}}, ignore=["lm_head"])
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    lengths = {"num_calibration_samples": len(rows), "max_seq_length": max(map(len, rows))}
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(name), dataset=data, recipe=recipe, **lengths)
    values = {}
    for key, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            weight = layer.weight.detach().float()
            codes = weight.unflatten(1, (-1, 32)) / layer.weight_scale.detach()[..., None]
            assert (codes - codes.round().clamp(-8, 7)).abs().max() < 1e-2, f"{key} was not rounded"
            values[f"{key}.weight"] = (weight.T if key in transposed else weight).contiguous()
    save_file(values, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
