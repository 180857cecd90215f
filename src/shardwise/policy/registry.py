"""Policies by transformers' `model_type`."""

from shardwise.policy.architectures import bert, gpt2, gpt_neox, llama, mixtral, t5
from shardwise.policy.declaration import Policy

_POLICIES: dict[str, Policy] = {
    model_type: architecture.POLICY
    for architecture in (bert, gpt2, gpt_neox, llama, mixtral, t5)
    for model_type in architecture.MODEL_TYPES
}


def register_policy(model_type: str, policy: Policy) -> None:
    """Uses `policy` for every module whose `config.model_type` is this. Its patterns start at that module."""
    _POLICIES[model_type] = policy


def policy_for(module: object) -> Policy | None:
    """The registered policy of a module's `config.model_type`, if it has one."""
    model_type = getattr(getattr(module, "config", None), "model_type", None)
    return _POLICIES.get(model_type) if isinstance(model_type, str) else None
