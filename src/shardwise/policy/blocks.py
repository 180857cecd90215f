"""Finds a model's blocks and the backbones that hold them: by a given policy, a registered one, or its structure."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from shardwise.errors import ConfigError
from shardwise.policy.declaration import Policy, require_policy
from shardwise.policy.registry import policy_for
from shardwise.policy.tree import Tree, has_forward, unwrapped
from shardwise.torch_internals import children_of

_LISTS = (nn.ModuleList, nn.Sequential)


def find_blocks(model: nn.Module, policy: Policy | None = None) -> dict[str, nn.Module]:
    """Qualified name -> block, in module order. Each block has parameters, is callable and lies in no other.

    A module that the model uses in several places is listed once, under its first name.
    """
    if policy is None:
        return _named(model, _outermost(list(_discover(model, _size(model)))))
    require_policy(policy)
    found = [block for pattern in policy.patterns for block in _declared(model, pattern)]
    blocks, outermost = _named(model, found), _named(model, _outermost(found))
    if nested := [name for name in blocks if name not in outermost]:
        raise ConfigError(f"The policy's block '{nested[0]}' lies inside another of its blocks. Name only one of them.")
    return blocks


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _named(model: nn.Module, blocks: Iterable[nn.Module]) -> dict[str, nn.Module]:
    wanted = set(map(id, blocks))
    return {name: module for name, module in model.named_modules() if id(module) in wanted}


def _outermost(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {id(module) for block in blocks for module in block.modules() if module is not block}
    return [block for block in blocks if id(block) not in inner]


def _children(parent: nn.Module, part: str) -> Iterator[tuple[str, nn.Module]]:
    """A pattern may pass through a wrapper such as torch.compile's, or spell it out."""
    return (parent if part in children_of(parent) else unwrapped(parent)).named_children()


def match(module: nn.Module, pattern: str) -> list[nn.Module]:
    """The modules with parameters that `pattern` names, starting at `module`."""
    level = [module]
    for part in pattern.split("."):
        children = (item for parent in level for item in _children(parent, part))
        level = [child for name, child in children if fnmatchcase(name, part)]
    return list(filter(_has_parameters, level))


def search(module: nn.Module, pattern: str) -> list[tuple[nn.Module, list[nn.Module]]]:
    """The outermost modules at which `pattern` starts, each with the blocks that it names there."""
    if blocks := match(module, pattern):
        return [(module, blocks)]
    return [found for child in module.children() for found in search(child, pattern)]


def _declared(model: nn.Module, pattern: str) -> list[nn.Module]:
    blocks = [block for _, found in search(model, pattern) for block in found]
    if not blocks:
        lists = dict.fromkeys(f"{name.rpartition('.')[0]}.*".lstrip(".") for name in find_blocks(model))
        advice = f"Try {' or '.join(map(repr, list(lists)[:4]))}." if lists else "See model.named_modules()."
        raise ConfigError(
            f"The policy's pattern '{pattern}' matches no module with parameters in {type(model).__name__}. {advice}"
        )
    for block in blocks:
        if not has_forward(block):
            raise ConfigError(
                f"The policy's pattern '{pattern}' matches a {type(block).__name__}, which is never called. "
                f"Name the modules in it: '{pattern}.*'."
            )
    return blocks


def registered_blocks(module: nn.Module) -> list[nn.Module]:
    """A task head or a wrapper shows its backbone's config too; only the backbone has the blocks right below it."""
    policy = policy_for(module)
    blocks = [block for pattern in policy.patterns for block in match(module, pattern)] if policy else []
    return list(filter(has_forward, blocks))


def _discover(module: nn.Module, model_size: int) -> Iterator[nn.Module]:
    """The blocks below a module that is not one itself."""
    if blocks := registered_blocks(module):
        yield from blocks
        return
    for child in module.children():
        yield from _list_item(child, model_size) if isinstance(module, _LISTS) else _discover(child, model_size)


def _list_item(module: nn.Module, model_size: int) -> Iterator[nn.Module]:
    """An item of a list is a block, unless it is never called, or is a whole model or most of one."""
    if not _has_parameters(module):
        return
    if not has_forward(module):
        for child in module.children():
            yield from _list_item(child, model_size)
    elif 2 * _size(module) > model_size or any(map(registered_blocks, module.modules())):
        yield from list(_discover(module, model_size)) or [module]
    else:
        yield module


class Backbone(NamedTuple):
    root: nn.Module  # where the policy's patterns start
    blocks: list[nn.Module]
    policy: Policy


def find_backbones(model: nn.Module, policy: Policy | None = None) -> list[Backbone]:
    """By `policy` if it says more than where the blocks are, and otherwise by the registered ones."""
    if policy is not None:
        find_blocks(model, policy)  # words the errors
    if policy is None or not policy.splits:
        return list({backbone.root: backbone for backbone in _registered(model)}.values())
    roots: dict[nn.Module, list[nn.Module]] = {}
    for pattern in policy.patterns:
        for root, blocks in search(model, pattern):
            roots.setdefault(root, []).extend(blocks)
    return [Backbone(root, list(dict.fromkeys(blocks)), policy) for root, blocks in roots.items()]


def describe(model: nn.Module, policy: Policy | None = None) -> dict[str, Policy]:
    """Each covered block's name, and its policy with every fact resolved."""
    tree = Tree(model)
    return {
        tree.name(unwrapped(block)): backbone.policy.resolve(tree.config(block), layer)
        for backbone in find_backbones(model, policy)
        for layer, block in enumerate(backbone.blocks)
    }


def has_plain_attention(model: nn.Module) -> bool:
    """Whether its policy says that each block has a causal attention, which treats a long row as a short one."""
    try:
        attentions: list[Any] = [policy.attention for policy in describe(model).values()] if policy_for(model) else []
    except ConfigError:  # a model with code of its own may borrow a `model_type`
        return False
    return bool(attentions) and all(each is not None and each.causal for each in attentions)


def _registered(module: nn.Module) -> Iterator[Backbone]:
    policy = policy_for(module)
    if policy is not None and policy.splits and (blocks := registered_blocks(module)):
        yield Backbone(module, blocks, policy)
        return
    for child in module.children():
        yield from _registered(child)
