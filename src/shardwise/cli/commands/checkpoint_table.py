"""What `shardwise checkpoint inspect` prints."""

import math
import re
from collections import defaultdict
from typing import Any

from shardwise.cli.text import size, table

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_SHOWN_OPTIONS = ("lr", "betas", "momentum", "eps", "weight_decay")


def summarize_inspection(result: dict[str, Any]) -> str:
    header = ("Tensor", "Shape", "Dtype", "Size", "With it")
    return f"{table(_facts(result))}\n\n{table([header, *_tensor_rows(result['tensors'])])}"


def _facts(result: dict[str, Any]) -> list[tuple[str, str]]:
    def known(*parts: tuple[str, str]) -> str:
        return ", ".join(form.format(result[key]) for key, form in parts if result[key] is not None)

    skipped = f" ({result['skipped_steps']:,} skipped)" if result["skipped_steps"] else ""
    mesh = [("data_size", "{} data rank(s)"), ("tensor_size", "{} tensor rank(s)")]
    mesh += [
        (key, f"{{}} {key.removesuffix('_size')} ranks")
        for key in ("sequence_size", "expert_size")
        if (result[key] or 1) > 1
    ]
    facts = [
        ("Checkpoint", result["path"]),
        ("Format", result["format"]),
        ("Step", f"{result['step']:,}{skipped}, after {result['samples']:,} samples"),
        ("Saved on", known(*mesh, ("stage", "ZeRO stage {}"), ("precision", "{}"))),
        ("Model", known(("architecture", "{}"), ("parameters", "{:,} parameters"))),
        ("Size", f"{size(result['bytes'])} of tensors"),
        ("Optimizer", known(("optimizer", "{}"))),
    ]
    for index, group in enumerate(result["groups"]):
        options = (f"{key} {_value(group['options'][key])}" for key in _SHOWN_OPTIONS if key in group["options"])
        facts.append((f"Group {index}", ", ".join((f"{group['weights']:,} weight(s)", *options))))
    facts += [
        ("Schedule", known(("scheduler", "{}"))),
        ("Loss scale", known(("loss_scale", "{:g}"))),
        ("Client state", ", ".join(result["client_state"])),
        ("Left out", f"{len(result['excluded']):,} frozen weight(s)" if result["excluded"] else ""),
        ("Other tags", ", ".join(result["other_tags"])),
    ]
    return [fact for fact in facts if fact[1]]


def _tensor_rows(tensors: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """Tensors that differ only in a layer's number share a row."""
    alike: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for tensor in tensors:
        remarks = [*tensor["states"], *(f"tied to {name}" for name in tensor["tied"])]
        remarks += ["buffer"] * (tensor["kind"] == "buffer") + ["frozen"] * tensor["frozen"]
        around = tuple(_NUMBER.split(tensor["name"], 1))
        alike[around, tuple(tensor["shape"]), tensor["dtype"], ", ".join(remarks)].append(tensor)
    rows: list[tuple[str, ...]] = []
    for (around, shape, dtype, remark), members in alike.items():
        name = members[0]["name"]
        if len(members) > 1:
            numbers = sorted(int(_NUMBER.findall(member["name"])[0]) for member in members)
            gapless = numbers[-1] - numbers[0] + 1 == len(numbers)
            span = f"{numbers[0]}..{numbers[-1]}" if gapless else ",".join(map(str, numbers))
            name = f"{{{span}}}".join(around)
        total = size(sum(member["bytes"] for member in members))
        rows.append((name, " x ".join(map(str, shape)) or "scalar", dtype, total, remark))
    return rows


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_value, value))})"
    return f"{value:.6g}" if isinstance(value, float) and math.isfinite(value) else str(value)
