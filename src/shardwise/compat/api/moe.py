"""`deepspeed.moe`: a layer of experts with DeepSpeed's names, capacity and dropping of tokens.

Each rank builds all experts, under their global numbers, and the engine splits them as it does any list.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.errors import ConfigError

_JITTER = 0.01


class TopKGate(nn.Module):
    def __init__(
        self,
        model_dim: int,
        num_experts: int,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 8,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if noisy_gate_policy not in (None, "None", "Jitter", "RSample"):
            raise ConfigError(f"noisy_gate_policy is {noisy_gate_policy!r}. Use 'Jitter', 'RSample' or None.")
        if not 1 <= k <= num_experts:
            raise ConfigError(f"k is {k}, and there are {num_experts} expert(s). Choose from 1 to that many.")
        self.wg = nn.Linear(model_dim, num_experts, bias=False)
        self.k, self.capacity_factor, self.eval_capacity_factor = k, capacity_factor, eval_capacity_factor
        self.min_capacity, self.noisy_gate_policy, self.drop_tokens = min_capacity, noisy_gate_policy, drop_tokens
        self.use_rts, self.top2_2nd_expert_sampling = use_rts, top2_2nd_expert_sampling

    def forward(self, tokens: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each token and expert, its weight and whether it goes there. Then the balance loss, and the choices."""
        noise, tokens = self.noisy_gate_policy if self.training else None, tokens.float()
        if noise == "Jitter":
            tokens = tokens * torch.empty_like(tokens).uniform_(1 - _JITTER, 1 + _JITTER)
        logits = functional.linear(tokens, self.wg.weight.float())
        chances, (count, experts) = logits.softmax(1), logits.shape
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        # In fp32, whose rounding decides where the product is a whole number.
        room = max(self.min_capacity, math.ceil(torch.tensor(factor * self.k, device="cpu") * (count / experts)))
        room = min(room, count) if self.drop_tokens else count
        if self.k == 1:
            chosen = _marks((_with_noise(logits) if noise == "RSample" else chances).argmax(1, keepdim=True), experts)
            balanced = chosen = chosen if used_token is None else chosen * used_token.reshape(-1, 1)
            kept = _best(chosen * torch.rand_like(chances) if self.use_rts else chosen, room) & chosen.bool()
        elif self.k == 2:
            balanced = _marks(chances.argmax(1, keepdim=True), experts)
            scores = _with_noise(logits) if self.top2_2nd_expert_sampling else logits
            second = _marks(scores.masked_fill(balanced.bool(), -torch.inf).argmax(1, keepdim=True), experts)
            # All first choices queue up before any second one.
            queue, chosen = torch.cat([balanced, second]), balanced + second
            kept = (queue * (queue.cumsum(0) <= room)).view(2, count, experts).any(0)
        else:
            chosen = _marks(chances.topk(self.k).indices, experts)
            balanced, kept = chosen / self.k, _best(chances * chosen, room) & chosen.bool()
        weights = chances * kept
        if self.k > 1:
            weights = weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).eps)
        return weights, kept, experts * (chances.mean(0) * balanced.float().mean(0)).sum(), chosen.sum(0)


def _with_noise(logits: Tensor) -> Tensor:
    return logits + torch.distributions.Gumbel(logits.new_zeros(()), logits.new_ones(())).sample(logits.shape)


def _marks(choices: Tensor, experts: int) -> Tensor:
    return choices.new_zeros(len(choices), experts).scatter_(1, choices, 1)


def _best(scores: Tensor, count: int) -> Tensor:
    """For each expert, that many tokens."""
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(0, scores.topk(count, 0).indices, True)


class Experts(nn.Module):
    def __init__(self, expert: nn.Module, count: int, group_name: str) -> None:
        super().__init__()
        self.deepspeed_experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(count))
        for param in self.parameters():
            vars(param).update(allreduce=False, group_name=group_name)

    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([_first(expert(part)) for expert, part in zip(self.deepspeed_experts, parts, strict=True)])


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


class MOELayer(nn.Module):
    def __init__(self, gate: TopKGate, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = gate, experts

    def forward(self, hidden: Tensor, used_token: Tensor | None = None) -> Tensor:
        tokens = hidden.reshape(-1, hidden.shape[-1])
        weights, kept, self.l_aux, self.exp_counts = self.gate(tokens, used_token)
        experts, places = kept.T.nonzero(as_tuple=True)
        results = self.experts(tokens[places].split(kept.sum(0).tolist()))
        weighted = results * weights[places, experts, None]
        return weighted.new_zeros(tokens.shape).index_add(0, places, weighted).to(results.dtype).view(hidden.shape)


class MoE(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if not 1 <= ep_size <= num_experts:
            raise ConfigError(
                f"ep_size is {ep_size}, and there are {num_experts} expert(s). Choose from 1 to that many."
            )
        self.use_residual, self.ep_size, self.num_experts = use_residual, ep_size, num_experts
        self.expert_group_name, self.num_local_experts = f"ep_size_{ep_size}", num_experts // ep_size
        capacity = capacity_factor, eval_capacity_factor, min_capacity
        options: Any = noisy_gate_policy, drop_tokens, use_rts, top2_2nd_expert_sampling
        gate = TopKGate(hidden_size, num_experts, k, *capacity, *options)
        self.deepspeed_moe = MOELayer(gate, Experts(expert, num_experts, self.expert_group_name))
        if use_residual:
            self.mlp, self.coefficient = expert, nn.Linear(hidden_size, 2)

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """`initialize` forms the groups."""

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the balance loss, and how many tokens chose each expert."""
        output = self.deepspeed_moe(hidden_states, used_token)
        if self.use_residual:
            of_experts, of_mlp = self.coefficient(hidden_states).softmax(-1).split(1, -1)
            output = output * of_experts + _first(self.mlp(hidden_states)) * of_mlp
        return output, self.deepspeed_moe.l_aux, self.deepspeed_moe.exp_counts


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    return next(((True, each.num_experts) for each in m.modules() if isinstance(each, MoE)), (False, 0))


def is_moe_param(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def is_moe_param_group(param_group: dict[str, Any]) -> bool:
    return param_group.get("moe", False)


def split_params_into_shared_and_expert_params(params: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    params = list(params)
    return [each for each in params if not is_moe_param(each)], list(filter(is_moe_param, params))


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Any, max_group_size: float | None = None
) -> list[dict[str, Any]]:
    """The groups without their experts, and then those. The engine needs no such split, but checkpoints have it."""
    shared, of_experts = [], []
    for group in [param_groups] if isinstance(param_groups, dict) else param_groups:
        others, experts = split_params_into_shared_and_expert_params(group["params"])
        shared.append(group | {"params": others})
        for name in dict.fromkeys(vars(each)["group_name"] for each in experts):
            members = [each for each in experts if vars(each)["group_name"] == name]
            of_experts.append(group | {"params": members, "name": name, "moe": True})
    return shared + of_experts


def configure_moe_param_groups(model_parameters: Iterable[Any]) -> list[dict[str, Any]]:
    given = list(model_parameters)
    groups = given if given and isinstance(given[0], dict) else [{"params": given, "name": "dense-params"}]
    return (
        groups if any(map(is_moe_param_group, groups)) else split_params_into_different_moe_groups_for_optimizer(groups)
    )
