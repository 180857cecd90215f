"""Measures the damage of each format to each matrix: the ranks share the work, and a journal keeps what is done."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from shardwise.formats import Format
from shardwise.quant.calibrated.batches import InputBatch, spread
from shardwise.quant.calibrated.damage.activations import InputNoise
from shardwise.quant.calibrated.damage.gradients import Felt, Probe, measure_gradients
from shardwise.quant.calibrated.damage.sensitivity import Sensitivity, of_block, of_table
from shardwise.quant.calibrated.plan import BlockOrder, Steps, is_multiplied
from shardwise.quant.calibrated.streaming import ALONE, Journal, Ranks
from shardwise.quant.calibrated.tables import TableSamples, TableSensitivity
from shardwise.quant.targets import Target

Options = Mapping[Target, Sequence[Format]]
Measured = dict[str, Tensor]  # "curvature", the "damages" of the options, and the fields of any coupling or factor

GRADIENT_TOKENS = 2560  # or a quarter of the calibration, up to `_MOST_GRADIENT_TOKENS`
_MOST_GRADIENT_TOKENS = 16384
_GRADIENTS, _CURVATURE = "gradients", "curvature-"  # entries of the journal; the second ends in the blocks done
_SUMS = "felt/"


def measure(
    plan: BlockOrder,
    batches: Sequence[InputBatch],
    options: Options,
    tables: Options,
    steps: Steps,
    ranks: Ranks = ALONE,
    journal: Journal | None = None,
    rounds_inputs: bool = False,
) -> dict[Target, Measured]:
    """Collective. Leaves out the matrices that the predictions do not depend on."""
    share = sum(batch.tokens for batch in batches) // 4
    batches = spread(batches, min(_MOST_GRADIENT_TOKENS, max(GRADIENT_TOKENS, share)))
    tensors, done = dict[str, Tensor](), 0
    if journal is not None:
        for entry in (each for each in journal.entries if each.startswith(_CURVATURE)):
            tensors, done = tensors | journal.read(entry), int(entry.removeprefix(_CURVATURE))
    if done < len(plan.blocks):
        felt, predictions, found = _gradients(
            plan, batches, {**options, **tables} if rounds_inputs else {}, tables, steps, ranks, journal
        )
        stream, advance = plan.stream(batches), steps("Measuring curvature", len(plan.blocks))
        for index, block in enumerate(plan.walk(stream)):
            # A pass through another rank's block costs less than sending it the inputs of its matrices would.
            is_own = index >= done and index % ranks.size == ranks.rank
            found |= _as_tensors(of_block(plan, stream, block, felt if is_own else {}, predictions), options)
            if index >= done and ((index + 1) % ranks.size == 0 or block is plan.blocks[-1]):
                tensors |= (found := ranks.gather(found))
                if journal is not None:
                    journal.save(f"{_CURVATURE}{index + 1}", found)
                found = {}
            advance()
    named = _by_matrix({key: each.cpu() for key, each in tensors.items()})
    measured = {target: named[target.name] for target in (*options, *tables) if "damages" in named[target.name]}
    return {target: own | {"damages": own["damages"] + own.get("noise", 0)} for target, own in measured.items()}


def _gradients(
    plan: BlockOrder,
    batches: Sequence[InputBatch],
    noisy: Options,
    tables: Options,
    steps: Steps,
    ranks: Ranks,
    journal: Journal | None,
) -> tuple[dict[Target, Felt], int, dict[str, Tensor]]:
    """Also the number of predictions, and what is known already: all of the tables, and the noise of rounded inputs."""
    targets = [target for block in plan.blocks for target in plan.targets[block] if is_multiplied(target)]
    if journal is not None and _GRADIENTS in journal.entries:
        known = journal.read(_GRADIENTS)
        named = _by_matrix({key.removeprefix(_SUMS): known.pop(key) for key in list(known) if key.startswith(_SUMS)})
        felt = {target: Felt.of(target, named[target.name]) for target in targets if target.name in named}
        return felt, int(known.pop("predictions")), known
    samples = [TableSamples(target) for target in tables]
    noises = [InputNoise(target) for target in (*targets, *tables) if target in noisy and not target.experts]
    probes: list[Probe] = [*samples, *noises]
    begin = partial(steps, "Measuring gradients", len(ranks.own(batches)))
    felt, predictions = measure_gradients(plan.model, plan.blocks, targets, batches, begin, ranks, plan.pager, probes)
    own = ranks.own([(each.target, each.gathered(ranks)) for each in samples if felt])
    known = ranks.gather(_as_tensors((found for each in own for found in of_table(*each, predictions)), tables))
    for each in noises if felt else ():
        by_group = each.damages(predictions, ranks)
        noise = [by_group.get(format.group_size, 0.0) for format in noisy[each.target]]
        known[f"{each.target.name}/noise"] = torch.tensor(noise, dtype=torch.float64)
    if journal is not None:
        sums = {f"{_SUMS}{t.name}/{key}": tensor for t in felt for key, tensor in felt[t].tensors().items()}
        journal.save(_GRADIENTS, sums | known | {"predictions": torch.tensor(predictions)})
    return felt, predictions, known


def _as_tensors(
    sensitivities: Iterable[tuple[Target, Sensitivity | TableSensitivity]], options: Options
) -> dict[str, Tensor]:
    """While the matrices are in memory."""
    tensors = {}
    for target, found in sensitivities:
        own = {"curvature": found.curvature, "damages": found.damages(target, options[target])}
        for_rounding = found.factor if isinstance(found, TableSensitivity) else found.coupling
        for name, value in (own | (vars(for_rounding) if for_rounding else {})).items():
            dtype = value.dtype if isinstance(value, Tensor) else torch.float64
            tensors[f"{target.name}/{name}"] = torch.as_tensor(value, dtype=dtype)
    return tensors


def _by_matrix(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    named = defaultdict[str, dict[str, Tensor]](dict)
    for key, tensor in tensors.items():
        name, _, field = key.rpartition("/")
        named[name][field] = tensor
    return named
