"""What `shardwise plan` prints."""

import json
from collections import defaultdict
from typing import Any

from shardwise.cli.text import size, table

Row = dict[str, Any]

_PARTS = ("weights", "gradients", "optimizer", "gathered", "activations", "process")
_HEADER = ("", "Stage", "TP", "Micro", "Also", *map(str.capitalize, _PARTS), "Peak", "Needs", "Sends", "Cost")
_LEGEND = "GB for one rank; Sends is for one step. * is proposed, + fits, - does not."


def summarize(result: Row, show_all: bool) -> str:
    kind = ("GPU" if result["device"] == "cuda" else "CPU rank") + "s" * (result["ranks"] > 1)
    hosts = result["ranks"] // result["ranks_per_host"]
    title = (
        f"{result['model']}: {result['parameters'] / 1e6:,.1f}M parameters in {result['precision']}, steps of "
        f"{result['batch_size']} x {result['seq_len']} tokens, on {result['ranks']} {kind} "
        f"of {size(result['memory_limit_bytes'])}{f' in {hosts} hosts' * (hosts > 1)}."
    )
    if result["rows"]:
        title += f" The data has {result['rows']:,} rows: {result['steps_per_epoch']:,} steps an epoch."
    proposed = next(row for row in result["choices"] if row.items() <= result.items())
    rows = result["choices"] if show_all else _best_of_each_kind(result["choices"], proposed)
    rows = sorted(rows, key=lambda row: (_offload(row), _splits(row), row["stage"]))
    cells = [_HEADER, *(_cells(row, row is proposed) for row in rows)]
    if result["device"] == "cuda":  # a GPU's peak does not count the process
        cells = [[cell for cell, name in zip(line, _HEADER, strict=True) if name != "Process"] for line in cells]  # type: ignore[misc]
    return "\n\n".join([title, f"{table(cells)}\n{_LEGEND}", "\n".join([*_verdict(result), *result["notes"]])])


def _best_of_each_kind(rows: list[Row], proposed: Row) -> list[Row]:
    """One for each stage and mesh, and one for each kind of offload."""
    kinds = defaultdict(list)
    for row in rows:
        kinds[_offload(row) or (row["stage"], _splits(row))].append(row)

    def order(row: Row) -> tuple[bool, bool, float]:
        return row is not proposed, not row["fits"], row["cost" if row["fits"] else "needed_memory_bytes"]

    return [min(members, key=order) for members in kinds.values()]


def _splits(row: Row) -> tuple[int, ...]:
    return tuple(row[f"{axis}_size"] for axis in ("tensor", "sequence", "expert"))


def _offload(row: Row) -> str:
    if row["offload_optimizer"] == "none":
        return ""
    return f"{'optimizer' if row['offload_param'] == 'none' else 'all state'} to {row['offload_optimizer']}"


def _extras(row: Row) -> list[str]:
    hybrid = f"shards of {row['shard_size'] * row['sequence_size']}" * (row["shard_size"] < row["data_size"])
    sizes = [f"{axis} size {row[f'{axis}_size']}" for axis in ("sequence", "expert") if row[f"{axis}_size"] > 1]
    recompute = f"recompute {row['recompute']}" * (row["recompute"] != "none")
    return list(filter(None, [*sizes, recompute, hybrid, _offload(row)]))


def _cells(row: Row, is_proposed: bool) -> tuple[str, ...]:
    sent = sum(
        row["traffic_bytes"][key] for key in ("gathers", "reductions", "replicas", "tensor", "sequence", "experts")
    )
    sizes = [
        *(row["memory_bytes"][part] for part in _PARTS),
        row["peak_memory_bytes"],
        row["needed_memory_bytes"],
        sent,
    ]
    mark = "-" if not row["fits"] else "*" if is_proposed else "+"
    settings = map(str, (row["stage"], row["tensor_size"], row["micro_batch_size"], ", ".join(_extras(row))))
    return mark, *settings, *(f"{each / 1e9:.{2 if each < 1e10 else 1}f}" for each in sizes), f"{row['cost']:.2f}x"


def _verdict(result: Row) -> list[str]:
    settings = [f"stage {result['stage']}", f"tensor size {result['tensor_size']}"]
    settings += [f"micro-batches of {result['micro_batch_size']}", *_extras(result)]
    facts = (
        f"{', '.join(settings)}. It peaks at {size(result['peak_memory_bytes'])}, and needs "
        f"{size(result['needed_memory_bytes'])} with headroom"
    )
    facts += f", and {size(result['disk_bytes'])} of disk for each rank." if result["disk_bytes"] else "."
    if not result["fits"]:
        return [f"Nothing fits. The nearest is {facts}"]
    where = f"is in {result['out']}" if result["out"] else f"(--out writes it): {json.dumps(result['config'])}"
    return [f"The cheapest that fits is {facts}", f"Its config {where}", f"Run it with: {result['command']}"]
