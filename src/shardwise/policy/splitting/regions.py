"""Turns a policy's attentions and MLPs into regions, checking each declared size against the real layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from shardwise.errors import ConfigError
from shardwise.layout import Cut, Part
from shardwise.policy.blocks import Backbone
from shardwise.policy.bytecode import names_used, reads_weight
from shardwise.policy.declaration import MLP, Attention, Attributes, Facts, Mixer
from shardwise.policy.plan import HeadArgument, HeadParameter, Projection, Region, Setting, SharedOutputs, WidthNorm
from shardwise.policy.splitting.cuts import Column, Cuts, attention_cuts, mlp_cuts, per_head, with_gates
from shardwise.policy.tree import Tree, is_norm, is_peft
from shardwise.torch_internals import parameters_of

_LEARNED_ACTIVATIONS = ("PReLU", "XIELUActivation")  # a config may ask for these in any architecture


def declared_regions(tree: Tree, backbone: Backbone, ranks: int) -> Iterator[Region]:
    policy = backbone.policy
    for layer, module in enumerate(backbone.blocks):
        facts = Facts(tree.config(module), layer)
        for field, sublayer in policy._sublayers(facts).items():
            if sublayer is None:
                continue
            block = _Block(tree, module, facts, facts.size(policy.hidden_size, "hidden_size"), policy.transposed, ranks)
            if isinstance(sublayer, MLP):
                region = block.mlp(sublayer)
            elif isinstance(sublayer, Mixer):
                if facts.size(sublayer.heads, "heads") < ranks:
                    continue  # its code cannot run on no heads, so it stays whole
                region = block.mixer(sublayer._resolve(facts, block.hidden_size))
            else:
                region = block.attention(sublayer, same_input=field == "attention")
            if not _is_bypassed(tree, region, module):
                yield region


def _is_bypassed(tree: Tree, region: Region, block: nn.Module) -> bool:
    """Whether the block's code may compute with a weight of the region without calling its layer.

    The built-in policies know when transformers' own classes do. Models with code of their own have often copied
    its slicing by `pretraining_tp`, which is idle at 1.
    """
    inside = set(block.modules())
    for projection in (*region.columns, region.row):
        for reader in inside.intersection(tree.ancestors(tree.modules[projection.name])):
            if type(reader).__module__.startswith("transformers.") or is_peft(reader):
                continue
            slices = getattr(reader, "pretraining_tp", getattr(tree.config(reader), "pretraining_tp", None))
            is_idle = slices == 1 and "pretraining_tp" in names_used(reader)
            if not is_idle and reads_weight(reader, {projection.name.rpartition(".")[2]}):
                return True
    return False


def bare_region(tree: Tree, columns: Sequence[nn.Module], row: nn.Module, cuts: Cuts) -> Region:
    """The region of these layers, with nothing else in it."""
    return Region(
        owner=tree.name(tree.owner([*columns, row])),
        columns=tuple(
            Projection(tree.name(layer), column.parts, tree.matrix(layer).transposed, column.idle_width)
            for layer, column in zip(columns, cuts.columns, strict=True)
        ),
        row=Projection(tree.name(row), cuts.row, tree.matrix(row).transposed),
    )


def head_parameter(tree: Tree, module: nn.Module, attribute: str, dim: int, cuts: Cuts) -> HeadParameter:
    param, heads = parameters_of(module).get(attribute), cuts.whole["heads"]
    if param is None or dim not in range(-param.dim(), param.dim()) or param.shape[dim] % heads:
        raise ConfigError(
            f"{tree.label(module)} has no parameter '{attribute}' whose dimension {dim!r} holds {heads} heads. "
            "Check the policy's head_parameters."
        )
    cut, ranks = Cut(dim % param.dim(), per_head(cuts, param.shape[dim] // heads)), len(cuts.local)
    if not all(cut.local_size(ranks, rank) for rank in range(ranks)):
        raise ConfigError(
            f"Cannot split {heads} heads over {ranks} ranks: every rank needs a head's part of '{attribute}' in "
            f"{tree.label(module)}. Use a smaller tensor-parallel size."
        )
    return HeadParameter(tree.name(module), attribute, cut)


@dataclass(frozen=True)
class _Block:
    tree: Tree
    module: nn.Module
    facts: Facts
    hidden_size: int
    transposed: bool
    ranks: int

    def mlp(self, mlp: MLP) -> Region:
        names = [mlp.up] if mlp.gate in (None, mlp.up) else [str(mlp.gate), mlp.up]
        matrices = (2,) if mlp.gate == mlp.up else (1,) * len(names)
        width = mlp._width(self.facts, self.hidden_size)
        cuts = mlp_cuts(width, matrices, self.ranks)
        region = self._region(names, mlp.down, cuts, mlp.attributes, f"MLP width {width}", same_input=True)
        learned = [module for module in self._beside(region) if type(module).__name__ in _LEARNED_ACTIVATIONS]
        return replace(region, head_norms=tuple(map(self.tree.name, learned)))

    def attention(self, attention: Attention, same_input: bool) -> Region:
        heads = attention._heads(self.facts, self.hidden_size)
        cuts = attention_cuts(heads, attention.layout, self.ranks)
        cuts = with_gates(cuts) if attention.gated else cuts
        sizes = f"{heads.queries} heads and {heads.keys} KV heads of size {heads.size}"
        region = self._region(attention.qkv, attention.output, cuts, attention.attributes, sizes, same_input)
        parameters = dict(self.facts.value(attention.head_parameters, "head_parameters"))
        head_norms = tuple(self._head_norm(name, heads.size) for name in attention.head_norms)
        width_norms = tuple(map(self._width_norm, attention.width_norms, cuts.columns))
        named = {*head_norms, *(norm.module for norm in width_norms)}
        for norm in filter(is_norm, self._beside(region) if heads.size != self.hidden_size else ()):
            shapes = {param.shape for param in norm.parameters()}
            if shapes == {(heads.size,)} and self.tree.name(norm) not in named:
                raise ConfigError(
                    f"{self.tree.label(norm)} is a norm of single heads, which the policy does not name. Its gradient "
                    "would count only one rank's heads. Add it to the attention's head_norms."
                )
        return replace(
            region,
            head_norms=head_norms,
            width_norms=width_norms,
            head_parameters=tuple(self._head_parameter(name, dim, cuts) for name, dim in parameters.items()),
            head_arguments=tuple(self._head_argument(name, cuts) for name in attention.head_arguments),
        )

    def mixer(self, mixer: Any) -> Region:
        """`mixer` is resolved. Its sizes are those of the real layers."""
        tree, heads, given = self.tree, mixer.heads, dict(mixer.parts)

        def parts(name: str, size: int) -> tuple[Part, ...]:
            sizes = given.get(name, (size,))
            if sum(sizes) != size or any(each % heads for each in sizes):
                raise ConfigError(
                    f"'{name}' of {tree.label(self.module)} has a size of {size}, which is not {list(sizes)} with "
                    f"each shared evenly by {heads} heads. Check the mixer's heads and parts."
                )
            return tuple(Part(each, each // heads) for each in sizes)

        def parameter(name: str) -> HeadParameter:
            module, attribute = self._holder(name)
            if (param := parameters_of(module).get(attribute)) is None:
                raise ConfigError(f"The policy names '{name}', but {tree.label(module)} has no such parameter.")
            return HeadParameter(tree.name(module), attribute, Cut(0, parts(name, len(param))))

        def setting(name: str) -> Setting:
            module, attribute = self._holder(name)
            if type(value := getattr(module, attribute, None)) is not int:
                raise ConfigError(f"The policy names '{name}', but {tree.label(module)} has no such whole number.")
            cut = Cut(0, parts(name, value))
            return Setting(tree.name(module), attribute, tuple(cut.local_size(self.ranks, each) for each in ranks))

        layers, ranks = {name: tree.child(self.module, name) for name in mixer.inputs}, range(self.ranks)
        row, matrices = tree.child(self.module, mixer.output), [tree.matrix(layer) for layer in layers.values()]
        columns = tuple(Column(parts(name, each.outputs), 1) for name, each in zip(layers, matrices, strict=True))
        cuts = Cuts(columns, parts(mixer.output, tree.matrix(row).inputs), {}, ())
        return replace(
            bare_region(tree, list(layers.values()), row, cuts),
            same_input=all(each.inputs == self.hidden_size for each in matrices),
            head_norms=tuple(map(self._name, mixer.head_norms)),
            head_parameters=tuple(map(parameter, mixer.parameters)),
            settings=tuple(map(setting, mixer.attributes)),
            shared=tuple(SharedOutputs(self._name(name), count) for name, count in dict(mixer.shared).items()),
        )

    def _name(self, path: str) -> str:
        return self.tree.name(self.tree.child(self.module, path))

    def _holder(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self.tree.child(self.module, path), attribute

    def _beside(self, region: Region) -> Iterator[nn.Module]:
        return next(self.tree.ancestors(self.tree.modules[region.columns[0].name])).children()

    def _region(
        self,
        column_names: Sequence[str],
        row_name: str,
        cuts: Cuts,
        attributes: Attributes,
        sizes: str,
        same_input: bool,
    ) -> Region:
        *columns, row = (self.tree.child(self.module, name) for name in (*column_names, row_name))
        for index, (layer, column) in enumerate(zip(columns, cuts.columns, strict=True)):
            # The keys and values of a cross-attention come from another model, which may have another size.
            inputs = self.hidden_size if same_input or index == 0 else self.tree.matrix(layer).inputs
            self._check(layer, inputs, _total(column.parts), sizes)
        self._check(row, _total(cuts.row), self.hidden_size, sizes)
        settings = tuple(self._setting(name, meaning, cuts) for name, meaning in dict(attributes).items())
        return replace(bare_region(self.tree, columns, row, cuts), settings=settings, same_input=same_input)

    def _check(self, layer: nn.Module, inputs: int, outputs: int, sizes: str) -> None:
        matrix = self.tree.matrix(layer)
        if matrix.transposed != self.transposed:
            raise ConfigError(
                f"{self.tree.label(layer)} stores its weight as {'[in, out]' if matrix.transposed else '[out, in]'}. "
                f"Give the policy transposed={matrix.transposed}."
            )
        if (matrix.inputs, matrix.outputs) != (inputs, outputs):
            raise ConfigError(
                f"{self.tree.label(layer)} maps {matrix.inputs} features to {matrix.outputs}, but the policy's hidden "
                f"size {self.hidden_size} and {sizes} make that {inputs} to {outputs}. Check its names and sizes."
            )

    def _setting(self, name: str, meaning: Any, cuts: Cuts) -> Setting:
        path, _, attribute = name.rpartition(".")
        if path.rpartition(".")[2] == "config":
            path, attribute = path.rpartition(".")[0], f"config.{attribute}"
        module = self.tree.child(self.module, path)
        holder = getattr(module, "config", None) if "." in attribute else module
        if not hasattr(holder, attribute.rpartition(".")[2]):
            raise ConfigError(f"The policy names '{name}', but {self.tree.label(module)} has no '{attribute}'.")
        if not isinstance(meaning, str):
            return Setting(self.tree.name(module), attribute, (meaning,) * self.ranks)
        if (value := getattr(holder, attribute.rpartition(".")[2])) != cuts.whole[meaning]:
            raise ConfigError(
                f"The policy says that '{attribute}' of {self.tree.label(module)} is the {meaning}, "
                f"{cuts.whole[meaning]}, but it is {value!r}. Check the policy's attributes and sizes."
            )
        return Setting(self.tree.name(module), attribute, tuple(local[meaning] for local in cuts.local))

    def _head_norm(self, name: str, head_size: int) -> str:
        norm = self.tree.child(self.module, name)
        if any(param.shape != (head_size,) for param in norm.parameters()):
            raise ConfigError(
                f"{self.tree.label(norm)} is one of the policy's head_norms, but its weights are not of the head size, "
                f"{head_size}. A norm across heads goes in width_norms."
            )
        return self.tree.name(norm)

    def _width_norm(self, name: str, column: Column) -> WidthNorm:
        norm, (part,) = self.tree.child(self.module, name), column.parts
        if any(param.shape != (part.size,) for param in norm.parameters()):
            raise ConfigError(
                f"{self.tree.label(norm)} is one of the policy's width_norms, but its weights are not as wide as its "
                f"layer's {part.size} outputs. A norm of single heads goes in head_norms."
            )
        return WidthNorm(self.tree.name(norm), part)

    def _head_parameter(self, name: str, dim: int, cuts: Cuts) -> HeadParameter:
        return head_parameter(self.tree, *self._holder(name), dim, cuts)

    def _head_argument(self, name: str, cuts: Cuts) -> HeadArgument:
        path, _, keyword = name.rpartition(".")
        if len(cuts.row) > 1:
            raise ConfigError(f"The head argument '{name}' cannot be cut to match the layout 'codegen'.")
        return HeadArgument(self.tree.name(self.tree.child(self.module, path)), keyword, *per_head(cuts))


def _total(parts: tuple[Part, ...]) -> int:
    return sum(part.size for part in parts)
