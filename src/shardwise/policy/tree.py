"""A model's modules by name, and what kind of layer each is."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise.errors import ConfigError, ModelError
from shardwise.torch_internals import children_of

# Under these names, torch.compile and activation checkpointing keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class LinearShape(NamedTuple):
    inputs: int
    outputs: int
    transposed: bool


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in module.named_children() if name in _WRAPPED), None)
    return module if inner is None else unwrapped(inner)


def _computes_like(module: nn.Module, package: str, name: str) -> bool:
    """Whether its forward is that of the class `name`. Names spare us importing the packages."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return owner.__name__ == name and owner.__module__.startswith(f"{package}.") and "forward" not in vars(module)


def _holds_only_its_weights(module: nn.Module) -> bool:
    names = {name for name, _ in module.named_parameters()}
    return "weight" in names and names <= {"weight", "bias"} and weight_of(module).is_floating_point()


def weight_of(module: Any) -> Tensor:
    return module.weight


def is_linear(module: nn.Module) -> bool:
    linear = _computes_like(module, "torch", "Linear") or _computes_like(module, "shardwise", "Linear")
    return linear and _holds_only_its_weights(module)


def is_embedding(module: nn.Module) -> bool:
    """Whether each output row depends on that token's row of the weight alone, and the gradient likewise."""
    if not isinstance(module, nn.Embedding) or not _holds_only_its_weights(module):
        return False
    name = type(module).__name__
    scaled = name.endswith("ScaledWordEmbedding") and _computes_like(module, "transformers", name)
    special = module.max_norm is not None or module.sparse or module.scale_grad_by_freq
    return (scaled or _computes_like(module, "torch", "Embedding")) and not special


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def is_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def base_layer(module: nn.Module) -> nn.Module:
    """The layer inside the wrapper of one of PEFT's adapters, or any other module itself."""
    return children_of(module).get("base_layer") or module


def conv1d_class(layer: nn.Module) -> Any:
    """Transformers' `Conv1D`, which stores [inputs, outputs], if the layer is one."""
    return next((kind for kind in type(layer).__mro__ if kind.__name__ == "Conv1D"), None)


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def matrix_of(module: nn.Module) -> LinearShape | None:
    """The sizes of a plain nn.Linear or Conv1D, with or without LoRA."""
    layer = base_layer(module) if type(module).__module__ == "peft.tuners.lora.layer" else module
    transposed = _computes_like(layer, "transformers", "Conv1D") and _holds_only_its_weights(layer)
    if not (transposed or is_linear(layer)):
        return None
    rows, columns = weight_of(layer).shape
    return LinearShape(rows, columns, True) if transposed else LinearShape(columns, rows, False)


class Tree:
    """A module that a model uses in several places goes by its first name."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = dict(model.named_modules())
        self._names = {module: name for name, module in self.modules.items()}
        self._holders: defaultdict[int, list[nn.Module]] = defaultdict(list)
        for module in self._names:
            for param in module.parameters(recurse=False):
                self._holders[id(param)].append(module)

    def name(self, module: nn.Module) -> str:
        return self._names[module]

    def label(self, module: nn.Module) -> str:
        return f"'{self.name(module)}' ({type(module).__name__})" if self.name(module) else type(module).__name__

    def holders(self, param: Tensor) -> list[nn.Module]:
        return self._holders[id(param)]

    def ancestors(self, module: nn.Module) -> Iterator[nn.Module]:
        """From its parent up to the model."""
        name = self.name(module)
        while name:
            name = name.rpartition(".")[0]
            yield self.modules[name]

    def config(self, module: nn.Module) -> Any:
        """The config of this module or of the nearest one around it. Each of CLIP's towers has its own."""
        configs = (getattr(each, "config", None) for each in (module, *self.ancestors(module)))
        return next((config for config in configs if config is not None), None)

    def owner(self, layers: list[nn.Module]) -> nn.Module:
        """The innermost module that holds all these layers and is called."""
        shared = set.intersection(*(set(self.ancestors(layer)) for layer in layers))
        called = (each for each in self.ancestors(layers[0]) if each in shared and has_forward(each))
        return next(called, self.model)

    def child(self, start: nn.Module, path: str) -> nn.Module:
        module = unwrapped(start)
        for part in filter(None, path.split(".")):
            found = children_of(module).get(part)
            if found is None:
                names = ", ".join(name for name, _ in module.named_children()) or "none"
                raise ConfigError(
                    f"The policy names '{path}', but {self.label(module)} has no module '{part}'. Its modules: {names}."
                )
            module = unwrapped(found)
        return module

    def matrix(self, module: nn.Module) -> LinearShape:
        if (matrix := matrix_of(module)) is None:
            raise ModelError(
                f"Cannot split {self.label(module)}: only a plain nn.Linear or Conv1D can be split, with or without "
                "LoRA. Split the model before you quantize, parametrize or otherwise wrap its layers."
            )
        return matrix


def has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward  # a script module's is a descriptor
