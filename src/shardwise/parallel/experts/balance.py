"""`global_balance_loss`: the routers' balance loss of all data ranks' micro-batches, taken as one batch.

That loss is the product of how often each expert is chosen and of its mean probability. The first has no gradient, so
once the ranks have added up their counts, each has one term of a sum.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Mesh
from shardwise.errors import ModelError
from shardwise.parallel.overrides import Override
from shardwise.torch_internals import in_backward


def setting_of(model: Any, *names: str) -> Any:
    values = (getattr(holder, name, None) for holder in (model, model.config.get_text_config()) for name in names)
    return next((value for value in values if value is not None), 0)


def balance_weight(model: Any) -> float:
    return setting_of(model, "router_aux_loss_coef", "aux_loss_coef")


def choice_counts(probabilities: Tensor, choices: int, counted: Tensor | None = None) -> Tensor:
    """How often each expert is chosen, by those rows that are `counted`."""
    chosen = probabilities.topk(choices).indices
    ones = torch.ones(chosen.shape, device=chosen.device)
    weights = ones if counted is None else ones * counted[:, None]
    return weights.new_zeros(probabilities.shape[-1]).index_add_(0, chosen.flatten(), weights.flatten())


def balance_globally(model: nn.Module, mesh: Mesh) -> Iterator[Override]:
    for module in model.modules():
        is_language_model = hasattr(type(module), "base_model_prefix") and "labels" in _arguments(module)
        if is_language_model and balance_weight(module):
            yield Override(module, "forward", _GlobalBalance(module, mesh))
            return


def _arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


class _GlobalBalance:
    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model, self._mesh, self._is_checked = model, mesh, False

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if not (model.training and torch.is_grad_enabled()) or in_backward():
            return forward(*args, **kwargs)
        as_dict = kwargs.get("return_dict")
        output = forward(*args, **kwargs | {"return_dict": True})
        if output.get("aux_loss") is not None and output.get("router_logits"):
            mask = (dict(zip(_arguments(model), args, strict=False)) | kwargs).get("attention_mask")
            balance = self._balance(output, mask).to(output.aux_loss.dtype)
            if output.get("loss") is not None:
                output["loss"] = output.loss + balance_weight(model) * (balance - output.aux_loss)
            output["aux_loss"] = balance
        return output if (setting_of(model, "return_dict") if as_dict is None else as_dict) else output.to_tuple()

    @torch.compiler.disable
    def _balance(self, output: Any, mask: Tensor | None) -> Tensor:
        choices, layers = setting_of(self._model, "num_experts_per_tok"), output.router_logits
        probabilities = torch.cat([logits.flatten(0, -2) for logits in layers]).softmax(-1)
        counted = None if mask is None else mask.flatten().float().repeat(len(layers))
        counts = choice_counts(probabilities.detach(), choices, counted)
        chances = probabilities.float().sum(0) if counted is None else (probabilities * counted[:, None]).sum(0)

        def given(counts: Tensor) -> Tensor:
            return len(counts) * (counts * chances).sum() / (counts.sum() / choices).square()

        if not self._is_checked:
            with self._mesh.together("global_balance_loss"):
                rounding = max(1e-4, 4 * torch.finfo(probabilities.dtype).eps)
                if (given(counts) - output.aux_loss).abs() > rounding * output.aux_loss:
                    raise ModelError(
                        f"{type(self._model).__name__} has a balance loss of another form than Switch Transformers', "
                        "so it cannot be taken over the global batch. Remove shardwise.global_balance_loss."
                    )
            self._is_checked = True
        return given(self._mesh.all_reduce(counts.clone()) / self._mesh.partners.size) * self._mesh.data_size
