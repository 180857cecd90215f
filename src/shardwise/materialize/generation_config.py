"""The generation config that comes with a model's weights."""

from __future__ import annotations

from typing import Any

from shardwise.errors import ModelError
from shardwise.materialize.conversion import is_transformers_model
from shardwise.storage import Tensors


def adopt_generation_config(model: Any, files: Tensors) -> None:
    """Take the stop tokens and sampling settings that come with the weights, unless the user has set others."""
    if not (is_transformers_model(model) and model.can_generate()):
        return
    kind = type(model.generation_config)
    try:
        default = kind.from_model_config(model.config)
    except NotImplementedError:  # a diffusion model's takes nothing from the model's config
        default = kind()
    if model.generation_config != default:
        return
    if (content := files.companion("generation_config.json")) is not None:
        try:
            model.generation_config = kind.from_dict(content)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The generation_config.json of {files.path} is not valid: {error}. Fix or delete it."
            ) from error
