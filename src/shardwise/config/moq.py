"""Quantized training (MoQ): from either of DeepSpeed's spellings to one set of settings."""

import re
from dataclasses import dataclass, replace
from typing import Any

from shardwise.config.catalog import Refusal, is_on
from shardwise.config.moq_schema import (
    EigenvalueSettings,
    QuantizeTraining,
    Shared,
    WeightQuantization,
    given,
    read_block,
)
from shardwise.config.reader import Document
from shardwise.config.sift import is_comment
from shardwise.config.spelling import did_you_mean

_FIRST, _SECOND, _EIGENVALUE = "quantize_training", "compression_training", "eigenvalue"
_WEIGHTS = f"{_SECOND}.weight_quantization"
_OTHER_COMPRESSION = (
    *("activation_quantization", "layer_reduction"),
    *("sparse_pruning", "row_pruning", "head_pruning", "channel_pruning"),
)


@dataclass(frozen=True)
class Rule:
    """What is to become of a weight."""

    start_bits: int
    target_bits: int
    period: int
    symmetric: bool
    groups: int  # equal runs of the flattened tensor, unless there is a `group_size`
    group_size: int | None  # inputs that share a step


@dataclass(frozen=True)
class Selection:
    key: str  # where it stands in the config
    patterns: tuple[str, ...] | None  # regexes for the names of layers; None: all weights of two or more dimensions
    rule: Rule


@dataclass(frozen=True)
class MoQSettings:
    selections: tuple[Selection, ...]
    offset: int
    stochastic: bool
    blending: float | None  # by how much the float weight's share falls in a step
    verbose: bool
    eigenvalue: EigenvalueSettings | None = None


def moq_of(document: Document, hints: list[str]) -> MoQSettings | None:
    """Adds to `hints` what was given and has no effect. Of a block that is off, that is its name."""
    values, inner = document.values, dict[str, list[str]]({_FIRST: [], _SECOND: [], _EIGENVALUE: []})
    first = read_block(document, _FIRST, values.get(_FIRST), QuantizeTraining, inner[_FIRST])
    second = read_block(document, _WEIGHTS, _weights(document, inner[_SECOND]), WeightQuantization, inner[_SECOND])
    outer = read_block(document, _EIGENVALUE, values.get(_EIGENVALUE), EigenvalueSettings, inner[_EIGENVALUE])
    shared, switch = second.shared_parameters, f"{_WEIGHTS}.shared_parameters.enabled"
    for key, block, has_settings in (
        (f"{_FIRST}.enabled", first, first.model_fields_set - {_EIGENVALUE}),
        (switch, shared, second.different_groups),
    ):
        if has_settings and "enabled" not in block.model_fields_set:
            raise document.error(key, f"'{key}' is missing, so the block would do nothing. Set it to true or false.")
    if first.enabled and shared.enabled:
        raise document.error(switch, f"'{_FIRST}' and '{_WEIGHTS}' are both enabled, but are one feature. Keep one.")
    if outer.enabled and first.eigenvalue.enabled:
        raise document.error(_EIGENVALUE, f"'{_EIGENVALUE}' and '{_FIRST}.{_EIGENVALUE}' are one setting. Keep one.")
    settings = None
    if first.enabled:
        settings = _from_first(document, first, inner[_FIRST])
    elif shared.enabled:
        settings = _from_second(document, second, inner[_SECOND])
    elif outer.enabled:
        raise document.error(_EIGENVALUE, f"'{_EIGENVALUE}' only slows a MoQ schedule. Enable '{_FIRST}' too.")
    if settings is not None and (outer.enabled or first.eigenvalue.enabled):
        key = _EIGENVALUE if outer.enabled else f"{_FIRST}.{_EIGENVALUE}"
        if (first if first.enabled else shared).quantize_weight_in_forward:
            raise document.error(key, f"'{key}' slows a schedule, and quantize_weight_in_forward has none. Keep one.")
        chosen = outer if outer.enabled else first.eigenvalue
        settings = replace(settings, eigenvalue=chosen)
        if chosen.measure == "fisher":
            inner[key.partition(".")[0]] += _written(key, chosen, "max_iter", "tol")
        if not first.enabled and not outer.enabled:
            inner[_FIRST] += (f"{_FIRST}.{name}" for name in sorted(first.model_fields_set - {_EIGENVALUE, "enabled"}))
    used = {_FIRST: first.enabled or first.eigenvalue.enabled, _SECOND: shared.enabled, _EIGENVALUE: outer.enabled}
    for key in filter(values.__contains__, inner):
        hints += inner[key] if settings is not None and used[key] else [key]
    return settings


def _weights(document: Document, hints: list[str]) -> Any:
    """The one block of `compression_training` that we have."""
    blocks = given(document, _SECOND, document.values.get(_SECOND))
    weights = blocks.pop("weight_quantization", None)
    for name, block in blocks.items():
        key = f"{_SECOND}.{name}"
        if name not in _OTHER_COMPRESSION and not is_comment(name):
            advice = did_you_mean(name, ["weight_quantization", *_OTHER_COMPRESSION])
            raise document.error(key, f"unknown key '{key}'. {advice}")
        if name in _OTHER_COMPRESSION and is_on(block):
            refusal = Refusal(name.replace("_", " "), "Remove it; weight_quantization works alone.")
            raise document.error(key, refusal.message(key))
        hints.append(key)
    return weights


def _from_first(document: Document, block: QuantizeTraining, hints: list[str]) -> MoQSettings:
    bits, schedule, algorithm = block.quantize_bits, block.quantize_schedule, block.quantize_algo
    kinds = {algorithm.q_type, block.quantize_type} - {None}
    if len(kinds) > 1:
        key = f"{_FIRST}.quantize_type"
        raise document.error(key, f"'{key}' contradicts '{_FIRST}.quantize_algo.q_type', the same setting. Keep one.")
    period, symmetric = schedule.quantize_period, "asymmetric" not in kinds
    rule = Rule(bits.start_bits, bits.target_bits, period, symmetric, block.quantize_groups, block.group_size)
    if block.quantize_weight_in_forward:
        rule = replace(rule, start_bits=rule.target_bits)
        hints += _written(f"{_FIRST}.quantize_bits", bits, "start_bits")
        hints += _written(f"{_FIRST}.quantize_schedule", schedule, "quantize_period")
    selections = [Selection(f"{_FIRST}.quantize_bits", None, rule)]
    return _checked(document, _FIRST, block, selections, schedule.schedule_offset, algorithm.rounding)


def _from_second(document: Document, block: WeightQuantization, hints: list[str]) -> MoQSettings:
    shared, selections = block.shared_parameters, []
    for name, group in block.different_groups.items():
        key, params = f"{_WEIGHTS}.different_groups.{name}", group.params
        start = params.target_bits if shared.quantize_weight_in_forward else params.start_bits
        if start is None:
            raise document.error(f"{key}.params", f"'{key}.params.start_bits' is missing. Add it.")
        if shared.quantize_weight_in_forward:
            hints += _written(f"{key}.params", params, "start_bits", "quantization_period")
        symmetric = (params.quantization_type or shared.quantization_type) == "symmetric"
        grouping = shared.quantize_groups, params.group_size or shared.group_size
        rule = Rule(start, params.target_bits, params.quantization_period, symmetric, *grouping)
        selections.append(Selection(key, _patterns(document, f"{key}.modules", group.modules), rule))
    if not selections:
        raise document.error(
            _WEIGHTS,
            f"'{_WEIGHTS}' is enabled, but has no different_groups. Add one, such as "
            '{"all": {"params": {"start_bits": 8, "target_bits": 4}, "modules": ["*"]}}.',
        )
    key = f"{_WEIGHTS}.shared_parameters"
    if all(group.params.group_size for group in block.different_groups.values()):
        hints += _written(key, shared, "quantize_groups", "group_size")
    return _checked(document, key, shared, selections, shared.schedule_offset, shared.rounding)


def _written(key: str, block: Any, *names: str) -> list[str]:
    return [f"{key}.{name}" for name in names if name in block.model_fields_set]


def _patterns(document: Document, key: str, patterns: list[str]) -> tuple[str, ...]:
    if not patterns:
        raise document.error(key, f"'{key}' is empty. Name some layers, or give \"*\" for all.")
    for pattern in patterns:
        try:
            re.compile("" if pattern == "*" else pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise document.error(key, f"'{key}' has {pattern!r}, which is no regex ({error}). Correct it.") from None
    return tuple(patterns)


def _checked(
    document: Document, key: str, shared: Shared, selections: list[Selection], offset: int, rounding: str
) -> MoQSettings:
    if shared.group_size and shared.quantize_groups > 1:
        raise document.error(key, f"'{key}' has quantize_groups and group_size, two ways to form groups. Keep one.")
    blending = shared.fp16_mixed_quantize.quantize_change_ratio if shared.fp16_mixed_quantize.enabled else None
    if blending and shared.quantize_weight_in_forward:
        raise document.error(
            key, f"'{key}' has fp16_mixed_quantize, a schedule, and quantize_weight_in_forward has none. Keep one."
        )
    for selection in selections:
        where, rule = selection.key, selection.rule
        if rule.target_bits > rule.start_bits:
            raise document.error(
                where, f"'{where}' would rise from {rule.start_bits} to {rule.target_bits} bits. Raise start_bits."
            )
        if rule.start_bits < 3 and (not rule.symmetric or rounding == "stochastic"):
            raise document.error(
                where,
                f"'{where}' never has more than {rule.start_bits} bit(s), and ternary and binary weights are symmetric "
                "and rounded to nearest. Choose those.",
            )
    return MoQSettings(tuple(selections), offset, rounding == "stochastic", blending, shared.quantize_verbose)
