"""A PEFT model seen as the plain model that computes the same. PEFT's own code merges, on one layer at a time."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.kernels import wide_dtype
from shardwise.layout import Shape
from shardwise.loading.outline import MetaCopy, copy_with
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.model_tensors import model_tensors
from shardwise.torch_internals import children_of

# Options of LoraConfig under which a layer is not one fixed matrix, or is not one of the base model's.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config", "use_qalora")
_EXACT_VARIANTS = ("DoraLinear", "DoraEmbedding", "DoraConv1d", "DoraConv2d", "DoraConv3d", "MiCALinear")


class Merged:
    """`model` is the plain model on meta, and `fetch` gives its tensors by their first names. Changes nothing.

    With `compute` false, a rank takes part in all the gathering, and its results have no meaning.
    """

    def __init__(
        self, model: nn.Module, fetch: Callable[[str], torch.Tensor], shapes: Mapping[int, Shape] | None, compute: bool
    ) -> None:
        if not has_adapter_layers(model):
            raise ConfigError("merge=True needs a PEFT model with LoRA layers, and this has none. Leave it out.")
        self._outline, self._fetch, self._compute = MetaCopy(model, shapes), fetch, compute
        _check_mergeable(self._outline.model)
        self._origins: dict[torch.Tensor, tuple[nn.Module, str]] = {}  # the wrapper, and the name in its plain layer
        self._ready: dict[tuple[nn.Module, str], torch.Tensor] = {}  # the rest of the layer that was merged last
        self.model = self._unwrapped(copy_with(self._outline.model, lambda param: param))
        _untie(self.model)
        self._tensors = {held.names[0]: held.tensor for held in model_tensors(self.model)}

    def fetch(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name]
        if tensor in self._outline.names:
            return self._fetch(self._outline.names[tensor])
        if (origin := self._origins.get(tensor)) is None:
            return tensor.cpu()  # a buffer
        if origin not in self._ready:
            self._ready.clear()
            self._ready = self._merge(origin[0])
        return self._ready.pop(origin)

    def source_of(self, name: str) -> str | None:
        """The PEFT model's name for the tensor that this one is, or is merged from."""
        tensor = self._tensors[name]
        if (origin := self._origins.get(tensor)) is not None:
            wrapper: Any = origin[0]
            tensor = wrapper.get_base_layer().get_parameter(origin[1])
        return self._outline.names.get(tensor)

    def _merge(self, wrapper: nn.Module) -> dict[tuple[nn.Module, str], torch.Tensor]:
        def filled(param: nn.Parameter) -> nn.Parameter:
            whole = self._fetch(self._outline.names[param])
            return nn.Parameter(whole.to(wide_dtype(whole.dtype), copy=self._compute), requires_grad=False)

        layer: Any = copy_with(wrapper, filled)
        for each in adapter_layers(layer) if self._compute else ():
            if unmerged := [name for name in each.active_adapters if name not in each.merged_adapters]:
                each.merge(adapter_names=unmerged)
        return {(wrapper, name): param.data for name, param in layer.get_base_layer().named_parameters()}

    def _unwrapped(self, module: Any) -> Any:
        import peft
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

        if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
            return self._unwrapped(module.base_model.model)
        if isinstance(module, ModulesToSaveWrapper):
            copies = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
            return self._unwrapped(copies[0] if copies else module.original_module)
        if isinstance(module, TrainableTokensWrapper):
            return self._unwrapped(module.token_adapter)
        if isinstance(module, BaseTunerLayer):
            # New parameters, which parts them from any that they are tied to: the adapter changes only this use.
            wrapper: Any = module
            plain = copy_with(module.get_base_layer(), lambda param: nn.Parameter(param.data, requires_grad=False))
            self._origins |= {param: (wrapper, name) for name, param in plain.named_parameters()}
            return plain
        children_of(module).update(
            {name: self._unwrapped(m) for name, m in children_of(module).items() if m is not None}
        )
        return module


def has_adapter_layers(model: nn.Module) -> bool:
    return "peft" in sys.modules and (bool(getattr(model, "peft_config", None)) or any(adapter_layers(model)))


def adapter_layers(model: nn.Module) -> Iterator[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return (module for module in model.modules() if isinstance(module, BaseTunerLayer))


def _check_mergeable(model: nn.Module) -> None:
    from peft.tuners.lora import layer as lora
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.tuners.tuners_utils import BaseTunerLayer

    for module in model.modules():
        for adapter, config in (vars(module).get("peft_config") or vars(module).get("_peft_config") or {}).items():
            if config.peft_type != "LORA":
                raise _refusal(f"the adapter {adapter!r}", f"it is {config.peft_type.value}, not LoRA")
            if option := next((name for name in _UNMERGEABLE if getattr(config, name, None)), None):
                raise _refusal(f"the adapter {adapter!r}", f"it uses {option}")
    kinds = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper)
    for name, layer in model.named_modules():
        if not isinstance(layer, BaseTunerLayer) or isinstance(layer, TrainableTokensLayer):
            continue
        base = layer.get_base_layer()
        if not isinstance(layer, kinds) or getattr(base, "groups", 1) != 1:
            raise _refusal(name, f"its base is a {type(base).__name__}{' in groups' * isinstance(layer, kinds)}")
        active = [adapter for adapter in layer.active_adapters if adapter in layer.r]
        for adapter in active:
            variant = type(layer.lora_variant[adapter]).__name__ if adapter in layer.lora_variant else None
            if variant and variant.removesuffix("Variant") not in _EXACT_VARIANTS:
                raise _refusal(name, f"it is a {variant}")
            if layer.use_dora.get(adapter) and len(active) > 1:
                raise _refusal(name, "DoRA is active beside another adapter")
            if layer.lora_bias.get(adapter) and getattr(base, "bias", None) is None:
                raise _refusal(name, "it has lora_bias, and the base layer has no bias to take it")


def _untie(model: Any) -> None:
    """The config must not tie what an adapter has made different, or loading would keep only one of the two."""
    if not is_transformers_model(model) or not (parted := _parted_ties(model)):
        return
    copies: dict[int, Any] = {}
    for part in filter(is_transformers_model, model.modules()):
        part.config = copy.deepcopy(part.config, copies)
        part.config.tie_word_embeddings = False
    if getattr(type(model.config).from_dict(model.config.to_dict()), "tie_word_embeddings", False):
        raise _refusal(
            parted[0], f"{type(model).__name__} always ties it to a weight that the adapter treats otherwise"
        )


def _parted_ties(model: Any) -> list[str]:
    tensors = {name: held.tensor for held in model_tensors(model) for name in held.names}
    ties = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    return [name for name, source in ties if tensors.get(name) is not tensors.get(source)]


def _refusal(what: str, cause: str) -> ModelError:
    return ModelError(f"Cannot merge {what} exactly: {cause}. Export without merge=True, which writes the adapter.")
