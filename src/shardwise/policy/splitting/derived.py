"""Derives a region from its linear layers alone, for a model with no policy. What would be a guess is refused."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn

from shardwise.errors import ConfigError
from shardwise.policy.bytecode import names_used, numbers_used, reads_weight
from shardwise.policy.declaration import Heads
from shardwise.policy.plan import Region, Setting
from shardwise.policy.splitting.cuts import Cuts, attention_cuts, mlp_cuts
from shardwise.policy.splitting.regions import bare_region, head_parameter
from shardwise.policy.tree import Tree, is_norm

_MEANINGS = {
    "head_size": r"head_(dim|size)|attention_head_size|key_value_proj_dim|d_(head|kv?)|dim_(per_)?head",
    "heads": r"(num_|n_?)(attention_)?heads?|heads",
    "kv_heads": r"(num|n)_(key_value|kv)_heads?",
    "heads_per_kv": r"num_key_value_groups|n_rep",
    "width": r"all_head_size|(embed|inner)_dim|(hidden|split)_size|d_model|n_embd|dim",
    "unrelated": r".*(layer|window|rotary|rope|chunk|bucket|distance|position).*",
}
_ATTENDING = {"softmax", "scaled_dot_product_attention", "get_interface", "matmul", "bmm", "baddbmm", "einsum"}
_MIXING = {"mean", "sum", "std", "var", "norm", "normalize", "layer_norm", "rms_norm", "topk", "chunk", "split", "roll"}
_OTHER_INPUT = re.compile(r"^(keys?|k|kv|context|memory|key_value_states)$|encoder_hidden|cross_attention")
_PER_HEAD_ARGUMENTS = {"alibi", "position_bias"}


class Guess(ConfigError):
    """How to split these layers cannot be told from the model."""


def _meaning(attribute: str) -> str | None:
    name = attribute.removeprefix("config.")
    return next((meaning for meaning, pattern in _MEANINGS.items() if re.fullmatch(pattern, name)), None)


@dataclass(frozen=True)
class Layers:
    """Column layers and the row layer that their outputs lead to."""

    tree: Tree
    columns: Sequence[nn.Module]
    row: nn.Module
    elsewhere: frozenset[nn.Module] = frozenset()  # modules in the same owner that belong to other regions
    # A tp_plan vouches for more than a list of names does: for these parameters, and for norms with no weights.
    head_parameters: Sequence[tuple[nn.Module, str]] = ()
    vouched: bool = False

    def region(self, ranks: int) -> Region:
        homes = list(dict.fromkeys(next(self.tree.ancestors(layer)) for layer in self.columns))
        code = list(dict.fromkeys([*homes, self.tree.owner([*self.columns, self.row])]))
        self._refuse_weight_reads()
        attends = any(names_used(home) & _ATTENDING or self._counts(home) for home in homes)
        if not attends and len(self.columns) <= 2:
            return self._mlp(homes, ranks)
        heads = self._heads(homes)
        cuts = self._attention_cuts(heads, ranks)
        norms = self._head_norms(homes, heads.size)
        self._refuse_others(homes, norms)
        for home in homes:
            if found := _PER_HEAD_ARGUMENTS.intersection(inspect.signature(home.forward).parameters):
                raise self._guess(f"{self.tree.label(home)} takes '{min(found)}', which has a part for each head")
        return replace(
            self._bare(cuts),
            head_norms=tuple(map(self.tree.name, norms)),
            head_parameters=tuple(head_parameter(self.tree, *place, 0, cuts) for place in self.head_parameters),
            settings=tuple(setting for module in code for setting in self._settings(module, cuts)),
        )

    @property
    def _width(self) -> int:
        return self.tree.matrix(self.row).inputs

    def _outputs(self) -> list[int]:
        return [self.tree.matrix(layer).outputs for layer in self.columns]

    def _bare(self, cuts: Cuts) -> Region:
        """A wrong `same_input` costs only time: fused layers check that they were given one tensor."""
        region = bare_region(self.tree, self.columns, self.row, cuts)
        arguments = inspect.signature(next(self.tree.ancestors(self.columns[0])).forward).parameters
        one_width = len({self.tree.matrix(layer).inputs for layer in self.columns}) == 1
        may_cross = len(self.columns) > 1 and any(map(_OTHER_INPUT.search, arguments))
        return replace(region, same_input=one_width and not may_cross)

    def _guess(self, reason: str) -> Guess:
        return Guess(
            f"Cannot tell how to split the layers that lead to {self.tree.label(self.row)}: {reason}. Declare the "
            "architecture in a shardwise.Policy, and test that with shardwise.check_policy."
        )

    def _unknown_layout(self) -> Guess:
        widths = zip(map(self.tree.name, self.columns), self._outputs(), strict=True)
        return self._guess(
            f"it takes {self._width} features, and {', '.join(f'{name!r} gives {width}' for name, width in widths)}. "
            "That is neither separate query, key and value layers nor an MLP, and a fused layer's layout is unknown"
        )

    def _mlp(self, homes: list[nn.Module], ranks: int) -> Region:
        if set(self._outputs()) != {self._width} or self.head_parameters:
            raise self._unknown_layout()
        self._refuse_others(homes, [])
        apart = {module for layer in (*self.columns, self.row) for module in layer.modules()} | self.elsewhere
        for module in (each for home in homes for each in home.modules() if each not in apart and not is_norm(each)):
            if found := names_used(module) & (_MIXING | _ATTENDING):
                raise self._guess(f"{self.tree.label(module)} calls {min(found)}(), which may mix the features")
        return self._bare(mlp_cuts(self._width, (1,) * len(self.columns), ranks))

    def _counts(self, module: nn.Module) -> dict[str, int]:
        """What a module's attributes say of its heads."""
        numbers = {name: value for name, value in vars(module).items() if type(value) is int} | numbers_used(module)
        meanings = {_meaning(name): value for name, value in numbers.items() if value > 0}
        return {key: meanings[key] for key in ("head_size", "heads", "heads_per_kv") if key in meanings}

    def _heads(self, homes: list[nn.Module]) -> Heads:
        width, narrow = self._width, [outputs for outputs in self._outputs() if outputs != self._width]
        counts = {key: value for home in homes for key, value in self._counts(home).items()}
        if len(self.columns) == 1 and self.vouched and not narrow and "heads_per_kv" in counts:
            kv_width = width // counts["heads_per_kv"]  # it borrows the keys and values of an earlier layer
        elif len(self.columns) == 2 and self.vouched and "heads_per_kv" in counts:
            kv_width = min(self._outputs())  # its keys serve as its values
            if sorted(self._outputs()) != [width // counts["heads_per_kv"], width]:
                raise self._unknown_layout()
        elif len(self.columns) >= 3 and (not narrow or (len(narrow) == 2 and narrow[0] == narrow[1])):
            kv_width = narrow[0] if narrow else width
        else:
            raise self._unknown_layout()
        if "head_size" not in counts and "heads" not in counts:
            raise self._guess(f"{self.tree.label(homes[0])} has no attribute such as head_dim to give its head size")
        size = counts.get("head_size") or width // counts["heads"]
        if not size or kv_width % size or width % kv_width or counts.get("heads", width // size) * size != width:
            raise self._guess(f"its widths {width} and {kv_width} do not fit {counts}")
        return Heads(width // size, kv_width // size, size)

    def _attention_cuts(self, heads: Heads, ranks: int) -> Cuts:
        cuts = attention_cuts(heads, None, ranks)
        query, key, _ = cuts.columns
        return cuts._replace(columns=tuple(query if outputs == self._width else key for outputs in self._outputs()))

    def _head_norms(self, homes: list[nn.Module], head_size: int) -> list[nn.Module]:
        norms = [child for home in homes for child in home.children() if is_norm(child)]
        shapes = [{param.shape for param in norm.parameters()} for norm in norms]
        fits = [found == {(head_size,)} or (self.vouched and not found) for found in shapes]
        is_ambiguous = head_size == self.tree.matrix(self.row).outputs
        return [] if is_ambiguous else [norm for norm, fit in zip(norms, fits, strict=True) if fit]

    def _refuse_others(self, homes: list[nn.Module], norms: list[nn.Module]) -> None:
        """Any other weight or norm might see only a rank's own features, unless it is too wide or too narrow to."""
        known = {module for each in (*self.columns, self.row, *norms) for module in each.modules()} | self.elsewhere
        near = {module for home in homes for module in home.modules()}
        hidden = self.tree.matrix(self.row).outputs
        for module in self.tree.owner([*self.columns, self.row]).modules():
            if module in known:
                continue
            may_be_inside = module in near and hidden in self._outputs()
            for name, param in module.named_parameters(recurse=False):
                if (module, name) not in self.head_parameters and (may_be_inside or param.shape != (hidden,)):
                    raise self._guess(f"nothing says what '{name}' of {self.tree.label(module)} does among them")
            if module in near and is_norm(module) and next(module.parameters(), None) is None:
                raise self._guess(f"nothing says what {self.tree.label(module)} normalizes")

    def _refuse_weight_reads(self) -> None:
        for layer in (*self.columns, self.row):
            parent = next(self.tree.ancestors(layer))
            if reads_weight(parent, {self.tree.name(layer).rpartition(".")[2]}):
                raise self._guess(f"{self.tree.label(parent)} reads the weight of {self.tree.label(layer)} itself")

    def _settings(self, module: nn.Module, cuts: Cuts) -> Iterator[Setting]:
        """Transformers' attention functions read the number of heads to a KV head, so that is always set."""
        groups = {name: value for name, value in vars(module).items() if _meaning(name) == "heads_per_kv"}
        for name, value in (groups | numbers_used(module)).items():
            meaning = _meaning(name)
            if meaning in cuts.whole and value == cuts.whole[meaning]:
                yield Setting(self.tree.name(module), name, tuple(local[meaning] for local in cuts.local))
            elif meaning in ("heads", "kv_heads", "heads_per_kv") or (
                meaning is None and value > 1 and value in cuts.whole.values()
            ):
                raise self._guess(f"nothing says what '{name}' ({value}) of {self.tree.label(module)} counts")
