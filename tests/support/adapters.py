"""Tiny PEFT models whose adapters already change the output."""

import warnings

import torch

from tests.support import models


def adapted(make_base=models.llama, config=None, name="default", **options):
    import peft

    with warnings.catch_warnings(action="ignore"):  # about Conv1D's storage, and adapters on tied weights
        config = config or peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear", **options})
        return stirred(peft.get_peft_model(make_base(), config, name))


@torch.no_grad()
def stirred(model):
    """Half of a new adapter is zero, which would hide the other half."""
    for name, param in model.named_parameters():
        if param.requires_grad or "lora_" in name:
            param += 0.05 * torch.randn_like(param)
    return model
