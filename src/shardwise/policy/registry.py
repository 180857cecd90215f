"""Policies by transformers' `model_type`, or by class."""

from importlib import import_module
from pkgutil import walk_packages

from torch import nn

from shardwise.errors import ConfigError
from shardwise.policy import architectures
from shardwise.policy.declaration import Policy, require_policy

_FOUND = walk_packages(architectures.__path__, f"{architectures.__name__}.")
_FILES = [import_module(name) for _, name, is_folder in _FOUND if not is_folder]
_POLICIES: dict[str | type, Policy] = {model_type: file.POLICY for file in _FILES for model_type in file.MODEL_TYPES}


def register_policy(architecture: str | type[nn.Module], policy: Policy) -> None:
    """Uses `policy` for every module of this class, or whose `config.model_type` is this. Its names start there."""
    is_class = isinstance(architecture, type) and issubclass(architecture, nn.Module)
    if not (is_class or (isinstance(architecture, str) and architecture)):
        raise ConfigError(f"Register a policy for a `config.model_type` or a module class, not for {architecture!r}.")
    require_policy(policy)
    _POLICIES[architecture] = policy


def policy_for(architecture: object) -> Policy | None:
    """The registered policy of a module or of a `model_type`, if it has one. That of a module's class comes first."""
    if isinstance(architecture, str):
        return _POLICIES.get(architecture)
    model_type = getattr(getattr(architecture, "config", None), "model_type", None)
    keys = [*type(architecture).__mro__, *([model_type] if isinstance(model_type, str) else [])]
    return next((_POLICIES[key] for key in keys if key in _POLICIES), None)
