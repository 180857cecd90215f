"""Describes an injected model to the native decoder: its blocks by its policy, and what lies around them by kind."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.formats import Format
from shardwise.infer.cpu_decoder.experts import read_mixture
from shardwise.infer.cpu_decoder.layers import local_heads, read_embedding, read_linear, read_rotary
from shardwise.infer.decoding import Declined, declining_misfits, read_stack
from shardwise.kernels.decoder.program import is_available
from shardwise.kernels.decoder.specs import (
    ACTIVATIONS,
    BlockSpec,
    HeadOffsets,
    LinearSpec,
    NetworkSpec,
    NormSpec,
    misfit,
)
from shardwise.layout import Cut
from shardwise.policy import Policy, Rotary
from shardwise.policy.blocks import Backbone
from shardwise.policy.splitting.vocabulary import output_layers
from shardwise.policy.stacks import is_stacked
from shardwise.policy.tree import Tree, base_layer, unwrapped
from shardwise.torch_internals import parameters_of

T = TypeVar("T")
# A few tokens would not show what these settings do, and no policy has words for them.
_UNDESCRIBED = ("attn_logit_softcapping", "attention_chunk_size", "clip_qkv")


class Reading(NamedTuple):
    network: NetworkSpec
    vocabulary: int
    context: int | None
    formats: set[Format | torch.dtype]  # of its matrices
    head: nn.Module
    head_cut: Cut | None
    logits_divisor: float


def read_model(model: nn.Module, policy: Policy | None, group: Group | None) -> Reading:
    if not is_available():
        raise Declined("the native kernels are not in use")
    if not all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers())):
        raise Declined("the model is not on the CPU")
    tree = Tree(model)
    with declining_misfits():
        return _Reader(tree, *read_stack(tree, policy), group).read()


class _Reader:
    def __init__(self, tree: Tree, backbone: Backbone, policies: list[Any], group: Group | None) -> None:
        self._tree, self._root, self._blocks = tree, backbone.root, backbone.blocks
        self._policies, self._group = policies, group
        self._read: set[nn.Module] = set()
        self._formats: set[Format | torch.dtype] = set()

    def read(self) -> Reading:
        tree, policy = self._tree, self._policies[0]
        for block, each in zip(self._blocks, self._policies, strict=True):
            _check_policy(each, any(map(is_stacked, block.modules())))
        self._check_config(config := tree.config(self._blocks[0]))
        blocks = tuple(map(self._block, self._blocks, self._policies))
        heads = _only(map(self._heads, self._blocks, self._policies, blocks), "heads")
        kinds = [each.attention.positions for each in self._policies]
        rotaries = [kind for kind in kinds if isinstance(kind, Rotary)]
        embedding_module, head_module = tree.child(self._root, policy.embedding), self._head_module(policy)
        embedding, head = self._embedding(embedding_module), self._linear(head_module)
        divisor = _multiplier(config, "logits_scaling")
        positions, first_position = self._learned_positions() if "learned" in kinds else (None, 0)
        embedding_norm, final_norm = self._outer_norms(policy)
        if stray := self._unread(tree.model):
            raise Declined(f"its policy does not describe {tree.name(stray[0])}")
        rows, columns = _share(embedding_module), _share(head_module)
        network = NetworkSpec(
            embedding=embedding,
            embedding_scale=_embedding_scale(embedding_module) * _multiplier(self._root, "embedding_multiplier"),
            own_tokens=rows and range(*rows.span),
            positions=positions,
            first_position=first_position,
            embedding_norm=embedding_norm,
            heads=heads,
            rotary=read_rotary(_only(rotaries, "rotary positions"), self._root) if rotaries else None,
            blocks=blocks,
            final_norm=final_norm,
            head=head._replace(gain=1 / divisor),
            logits=len(range(*columns.span)) if columns else head.outputs,
            leads=self._group is None or self._group.rank == 0,
        )
        if reason := misfit(network):
            raise Declined(reason)
        vocabulary, context = rows.cut.size if rows else embedding.outputs, positions and positions.outputs
        context = context and context - first_position
        return Reading(network, vocabulary, context, self._formats, head_module, columns and columns.cut, divisor)

    def _check_config(self, config: Any) -> None:
        for name in _UNDESCRIBED:
            if getattr(config, name, None):
                raise Declined(f"its config sets {name}")
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if slides else None
        if window and all(policy.attention.window != window for policy in self._policies):
            raise Declined("its config has a sliding window that its policy does not describe")

    def _block(self, block: nn.Module, policy: Any) -> BlockSpec:
        attention, mlp, gain = policy.attention, policy.mlp, _multiplier(block, "residual_multiplier")
        gate, up, down = (None, None, None) if mlp is None else (mlp.gate, mlp.up, mlp.down)
        names = (*attention.qkv, attention.output, gate, up, down)
        modules = {name: self._tree.child(block, name) for name in names if name is not None}
        if any((_share(module) is None) != (self._group is None) for module in modules.values()):
            raise Declined("its blocks are not split over the ranks of this group")
        linears = {name: self._linear(module) for name, module in modules.items()}
        norms = [self._norm(self._tree.child(block, name), policy) for name in attention.head_norms]
        attention_norm = self._norm(self._tree.child(block, attention.norm), policy)
        if (mixture := read_mixture(self._tree, block, self._group, gain)) is not None:
            self._read.update(mixture.modules)
            self._formats.update(map(_format_of, (mixture.spec.up, mixture.spec.down)))
        activation = mlp.activation if mixture is None else getattr(self._tree.config(block), "hidden_act", None)
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise Declined(f"its activation is {activation!r}")
        return BlockSpec(
            attention_norm=attention_norm,
            sinks=self._sinks(block, attention),
            qkv=tuple(linears[name] for name in attention.qkv),
            query_norm=norms[0] if norms else None,
            key_norm=norms[1] if norms else None,
            rotates=isinstance(attention.positions, Rotary),
            scaling=attention.scaling,
            window=attention.window,
            output=linears[attention.output]._replace(gain=gain),
            mlp_norm=self._norm(self._mlp_norm(block, mlp), policy),
            up=tuple(linears[name] for name in dict.fromkeys((gate, up)) if name is not None),
            gated=gate is not None,
            activation=activation,
            down=None if down is None else linears[down]._replace(gain=gain),
            parallel=bool(policy.parallel_residual),
            mixture=mixture and mixture.spec,
        )

    def _mlp_norm(self, block: nn.Module, mlp: Any) -> nn.Module:
        """That before experts is the block's one norm that the attention leaves."""
        if mlp is not None and mlp.norm is not None:
            return self._tree.child(block, mlp.norm)
        children = set(block.children())
        found = [module for module in self._unread(block) if module in children]
        if len(found) != 1:
            raise Declined(f"{self._tree.name(block)} has not just one norm before its experts")
        return found[0]

    def _sinks(self, block: nn.Module, attention: Any) -> Tensor | None:
        for name in dict(attention.head_parameters):
            path, _, last = name.rpartition(".")
            held = parameters_of(owner := self._tree.child(block, path))
            if len(attention.head_parameters) > 1 or last != "sinks" or held.keys() != {last}:
                raise Declined("its heads have parameters of their own")
            self._read.add(owner)
            return held[last]
        return None

    def _heads(self, module: nn.Module, policy: Any, block: BlockSpec) -> HeadOffsets:
        share, first = _share(self._tree.child(module, policy.attention.output)), 0
        if share is not None:
            first = share.span[0] // policy.attention.head_size
        return local_heads(policy.attention, sum(each.outputs for each in block.qkv), block.output.inputs, first)

    def _head_module(self, policy: Policy) -> nn.Module:
        if policy.head is not None:
            return self._tree.child(self._root, policy.head)
        found = next(output_layers(self._tree, self._root), None)
        rest = [module for module in self._unread(self._tree.model) if isinstance(module, nn.Linear)]
        if found is None and (len(rest) != 1 or hasattr(self._tree.model, "get_output_embeddings")):
            raise Declined("it has no output layer over a vocabulary")
        return unwrapped(rest[0] if found is None else found)

    def _learned_positions(self) -> tuple[LinearSpec, int]:
        tables = [module for module in self._unread(self._root) if isinstance(module, nn.Embedding)]
        if len(tables) != 1 or (positions := self._embedding(tables[0])).update is not None:
            raise Declined("its learned positions are not one plain embedding")
        return positions, getattr(tables[0], "offset", 0)

    def _outer_norms(self, policy: Policy) -> tuple[NormSpec | None, NormSpec | None]:
        """One norm outside the blocks comes after them. Of two, the first follows the embedding."""
        inside = {module for block in self._blocks for module in block.modules()}
        outside = [module for module in self._unread(self._root) if module not in inside]
        vectors = [module for module in outside if all(param.dim() == 1 for param in module.parameters())]
        *_, first, last = None, None, *(self._norm(module, policy) for module in vectors[:2])
        return first, last

    def _linear(self, module: nn.Module) -> LinearSpec:
        return self._noted(module, read_linear(self._tree.name(module), module))

    def _embedding(self, module: nn.Module) -> LinearSpec:
        return self._noted(module, read_embedding(self._tree.name(module), module))

    def _noted(self, module: nn.Module, linear: LinearSpec) -> LinearSpec:
        self._read.update(module.modules())
        self._formats.add(_format_of(linear))
        return linear

    def _norm(self, module: nn.Module, policy: Any) -> NormSpec:
        held, norm = parameters_of(module), policy.norm
        if not held.keys() <= {"weight", "bias"}:
            raise Declined(f"{self._tree.name(module)} is no plain norm")
        self._read.add(module)
        return NormSpec(held.get("weight"), held.get("bias"), norm.eps, norm.offset, norm.kind == "layer")

    def _unread(self, root: nn.Module) -> list[nn.Module]:
        unread = (module for module in root.modules() if module not in self._read)
        return [module for module in unread if any(param is not None for param in parameters_of(module).values())]


def _check_policy(policy: Any, has_experts: bool) -> None:
    attention, mlp, norm = policy.attention, policy.mlp, policy.norm
    if policy.cross_attention is not None or (attention is not None and attention.causal is False):
        raise Declined("it is no causal decoder")
    facts = {"attention": attention, "mlp": mlp or has_experts or None, "norm": norm, "embedding": policy.embedding}
    if attention is not None:
        facts |= {f"attention {name}": getattr(attention, name) for name in ("norm", "scaling", "positions", "causal")}
    if mlp is not None and not has_experts:
        facts |= {"mlp norm": mlp.norm, "activation": mlp.activation}
    if missing := [name for name, fact in facts.items() if fact is None]:
        raise Declined(f"its policy does not state its {missing[0]}")
    if norm.placement != "before":
        raise Declined("its norms lie in the path of the residual")
    if attention.positions == "relative" or len(attention.head_norms) not in (0, 2):
        raise Declined("its heads have parameters of their own")
    if attention.gated or attention.width_norms or policy.mixer is not None:
        raise Declined("its attention has gates, norms across heads or a mixer beside it")


def _format_of(linear: LinearSpec) -> Format | torch.dtype:
    return linear.weight.dtype if isinstance(linear.weight, Tensor) else linear.weight.format


def _multiplier(owner: Any, name: str) -> float:
    """One of Granite's."""
    value = getattr(owner, name, 1.0)
    if not isinstance(value, int | float) or not 1e-30 < abs(value) < 1e30:
        raise Declined(f"its {name} is {value!r}")
    return float(value)


def _only(values: Iterable[T], what: str) -> T:
    first, *others = values
    if any(other != first for other in others):
        raise Declined(f"its blocks differ in their {what}")
    return first


def _share(module: nn.Module) -> Any:
    return vars(base_layer(module)).get("share")


def _embedding_scale(module: nn.Module) -> float:
    layer: Any = base_layer(module)
    scale = getattr(layer, "embed_scale", 1.0)
    return float(scale.to(layer.weight.dtype) if isinstance(scale, Tensor) else scale)
