"""Which embeddings and output layers can be cut by token. One that cannot stays whole, which is always right."""

from collections.abc import Iterable, Iterator

from torch import nn

from shardwise.errors import ConfigError
from shardwise.layout import Cut, Part
from shardwise.policy.blocks import Backbone
from shardwise.policy.bytecode import reads_weight
from shardwise.policy.declaration import Facts
from shardwise.policy.plan import Vocabulary
from shardwise.policy.tree import Tree, is_embedding, is_linear, is_peft, weight_of

_PAD_TO = 8
_GETTERS = {"get_input_embeddings", "get_output_embeddings"}


def declared_layers(tree: Tree, backbone: Backbone) -> Iterator[nn.Module]:
    """A backbone's token embedding and the output layer on top of it."""
    policy = backbone.policy
    embedding = policy._embedding(Facts(tree.config(backbone.blocks[0])))
    for name, kind, word in ((embedding, nn.Embedding, "embedding"), (policy.head, nn.Linear, "linear layer")):
        if name is not None:
            layer = tree.child(backbone.root, name)
            if not any(isinstance(module, kind) for module in layer.modules()):  # a wrapper of one stays whole
                raise ConfigError(f"The policy's {tree.label(layer)} is no {word}. Check its embedding and head.")
            yield layer
    if embedding is not None:
        yield from output_layers(tree, backbone.root)


def output_layers(tree: Tree, root: nn.Module) -> Iterator[nn.Module]:
    for module in (root, *tree.ancestors(root)):
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            if isinstance(head, nn.Module):
                yield head


def vocabularies(tree: Tree, layers: Iterable[nn.Module]) -> tuple[Vocabulary, ...]:
    weights = {id(weight_of(layer)): weight_of(layer) for layer in layers if is_embedding(layer) or is_linear(layer)}
    return tuple(
        Vocabulary(
            Cut(0, (Part(weight.shape[0]),), pad_to=_PAD_TO),
            embeddings=tuple(map(tree.name, filter(is_embedding, holders))),
            heads=tuple(map(tree.name, filter(is_linear, holders))),
        )
        for weight in weights.values()
        if (holders := tree.holders(weight)) and all(_can_cut(tree, holder) for holder in holders)
    )


def _can_cut(tree: Tree, layer: nn.Module) -> bool:
    if not (is_embedding(layer) or is_linear(layer)):
        return False
    around = list(tree.ancestors(layer))
    if any(is_peft(module) and not hasattr(module, "peft_config") for module in around):  # wraps a layer, not a model
        return False
    bias = getattr(layer, "bias", None)
    if bias is not None and any(holder is not layer and holder not in around[:1] for holder in tree.holders(bias)):
        return False
    names = {
        name.rpartition(".")[2] for name, each in tree.model.named_modules(remove_duplicate=False) if each is layer
    }
    return not any(reads_weight(module, names | _GETTERS) for module in around)
