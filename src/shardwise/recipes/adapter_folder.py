"""A LoRA adapter's folder, as a model to evaluate."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.adapters import adapter_tensors
from shardwise.checkpoint.outline import Outline
from shardwise.checkpoint.staging import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from shardwise.comm import get_mesh
from shardwise.errors import ModelError
from shardwise.materialize.report import listing
from shardwise.recipes.lora import add_adapter
from shardwise.storage import WeightFiles, read_json
from shardwise.train import Engine, whole

_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # the other initializations change the base weights
_REFUSED = (
    "megatron_config",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "trainable_token_indices",
)
_REMEDY = "Merge it into its base with PEFT, and give the merged model."


def find_adapter_weights(folder: Path) -> Path | None:
    return next((folder / name for name in (ADAPTER_WEIGHTS, "adapter_model.bin") if (folder / name).is_file()), None)


@dataclass(frozen=True)
class AdapterFolder:
    weights: Path
    options: dict[str, Any]  # the content of its config
    base: str

    @staticmethod
    def open(folder: Path) -> "AdapterFolder":
        path, weights = folder / ADAPTER_CONFIG, find_adapter_weights(folder)
        options = read_json(path)
        if options.get("peft_type") != "LORA":
            raise ModelError(f"{path} has peft_type {options.get('peft_type')!r}, and not 'LORA'. {_REMEDY}")
        refused = [name for name in _REFUSED if options.get(name)]
        if options.get("init_lora_weights", True) not in _KEEP_THE_BASE:
            refused.append("init_lora_weights")
        if refused:
            raise ModelError(f"{path} sets {refused[0]}, which this command cannot follow. {_REMEDY}")
        if not isinstance(base := options.get("base_model_name_or_path"), str) or not base:
            raise ModelError(f"{path} names no base model. Set base_model_name_or_path to its hub id or folder.")
        if weights is None:
            raise ModelError(f"{folder} has no {ADAPTER_WEIGHTS}. Give the whole folder of the adapter.")
        WeightFiles(weights).close()
        return AdapterFolder(weights, options, base)

    def wrap(self, model: Any) -> Any:
        """`model` with the adapter's layers, which `fill` gives their values."""
        import peft

        try:
            options = self.options | {"init_lora_weights": True, "inference_mode": True, "task_type": "CAUSAL_LM"}
            model = add_adapter(model, peft.PeftConfig.from_peft_type(**options))
        except Exception as error:  # PEFT raises many kinds
            cause = " ".join(str(error).split())[:300]
            raise ModelError(
                f"{self.weights.with_name(ADAPTER_CONFIG)} does not fit its base {self.base}: {cause} Correct the file."
            ) from error
        for name, module in model.named_modules():
            if name.endswith(".lora_magnitude_vector.default"):  # DoRA made it from base weights that are not there yet
                module.weight = torch.nn.Parameter(torch.zeros(module.weight.shape), requires_grad=False)
        return model

    def fill(self, engine: Engine) -> None:
        """Collective."""
        outline = Outline(engine.module)
        wanted = adapter_tensors(outline.model, "default")
        of_base = outline.model.state_dict(keep_vars=True)  # an adapter may bring some of these, such as embeddings
        with get_mesh().together("loading the adapter"), WeightFiles(self.weights) as files:
            places = {key: tensor for key, tensor in (of_base | wanted).items() if key in files.specs}
            faults = {
                "Missing": [key for key in wanted if key not in places and key not in of_base],
                "Not in the model": [key for key in files.specs if key not in places],
                "Of another shape": [key for key, tensor in places.items() if tensor.shape != files.specs[key].shape],
            }
            if text := " ".join(f"{label}: {listing(keys)}." for label, keys in faults.items() if keys):
                raise ModelError(f"{self.weights} does not match its config and {self.base}. {text} Check the base.")
            for key, tensor in places.items():
                value = files.read(key).to(engine.device)
                if tensor in outline.names:
                    whole.write_weight(*whole.locate(engine.module.get_parameter(outline.names[tensor])), value)
                else:
                    tensor.copy_(value)  # a buffer, which the outline shares
