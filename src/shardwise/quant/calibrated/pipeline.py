"""The stages in their order. The model keeps its floats until the last, so a failure leaves it as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError, DataError
from shardwise.formats import Format, Packed
from shardwise.kernels.heap import trim_heap
from shardwise.materialize import Source
from shardwise.policy import find_blocks
from shardwise.quant.accounting import account
from shardwise.quant.calibrated.batches import InputBatch, read_batches, spread
from shardwise.quant.calibrated.budget import Budget
from shardwise.quant.calibrated.damage.hessians import Coupling, Factor
from shardwise.quant.calibrated.damage.measuring import measure
from shardwise.quant.calibrated.fitting import round_blocks, round_plainly
from shardwise.quant.calibrated.patching import undisturbed
from shardwise.quant.calibrated.plan import BlockOrder, by_block
from shardwise.quant.calibrated.scoring import Scores, score
from shardwise.quant.calibrated.settings import (
    QuantizeSettings,
    check,
    check_amount,
    check_values,
    check_weight,
    warn_of_little,
)
from shardwise.quant.calibrated.stream import Route, StandIns
from shardwise.quant.calibrated.streaming import ALONE, Journal, Pager, Ranks, RoundedMatrices
from shardwise.quant.calibrated.tables import round_table
from shardwise.quant.report import QuantizationReport
from shardwise.quant.targets import Target, install, warn_of_floats

Progress = Callable[[str, int, int], None]  # a stage, and how many of how many steps are done

_HELD_OUT_TOKENS = 2048  # or an eighth of the calibration, if that is less
_TABLES = "tables"  # an entry of the journal


def run(
    model: nn.Module,
    settings: QuantizeSettings,
    calibration: Any,
    progress: Progress | None = None,
    evaluation: Any = None,
) -> QuantizationReport:
    """Packs a model that is in memory, in place."""
    quantizer = Quantizer(model, settings, progress)
    check_values(model, quantizer.budget)
    if calibration is None and settings.method != "rtn":
        raise ConfigError('Quantizing by curvature needs calibration=: batches for the model. Or give method="rtn".')
    with quantizer.running():
        batches = [] if calibration is None else read_batches(model, calibration, "calibration", quantizer.device)
        check_amount(settings, tokens := sum(batch.tokens for batch in batches))
        judged = [] if evaluation is None else read_batches(model, evaluation, "evaluation", quantizer.device)
        if evaluation is not None and not judged:
            raise DataError("evaluation= has no tokens. Give some batches, or leave it out.")
        if judged and not Route(model, {}, judged[0]).has_logits:
            raise ConfigError("evaluation= is for perplexity and KL, and this model gives no logits. Leave it out.")
        if settings.method == "rtn":
            judged = judged or (spread(batches, _HELD_OUT_TOKENS) if batches else [])
        elif evaluation is None and len(batches) > 3 and quantizer.plan(batches).route.has_logits:
            judged = spread(batches, min(_HELD_OUT_TOKENS, tokens // 8))
            batches = [batch for batch in batches if batch not in judged]
        rounded = quantizer.round(batches)
        report = quantizer.report(rounded, judged)
        for target, packed in rounded.items():
            install(target, target.weight_of(packed).matrix, target.param.dtype)
    trim_heap()
    warn_of_floats(model, quantizer.formats)
    return report


class Quantizer:
    """Rounds a model's matrices, and changes none of them. `round` and `report` are collective."""

    def __init__(
        self, model: nn.Module, settings: QuantizeSettings, progress: Progress | None = None, ranks: Ranks = ALONE
    ) -> None:
        self.model, self.budget, self._method = model, check(model, settings), settings.method
        self._progress, self._ranks, self._pager = progress, ranks, Pager()
        self._blocks = _blocks_of(model, self.budget)
        self._plan: BlockOrder | None = None
        self.formats: dict[Target, Format] = {}  # known once `round` has chosen them
        self._findings: dict[Target, tuple[float, float]] = {}  # curvature and predicted damage

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def curvatures(self) -> dict[str, float]:
        """By name, once `round` has measured them."""
        return {target.name: curvature for target, (curvature, _) in self._findings.items()}

    def stream_from(self, source: Source, device: torch.device) -> None:
        """For a model on meta. From now on it has the matrices of one block at a time."""
        targets = {id(target.param): target for target in (*self.budget.options, *self.budget.outer)}

        def check_param(param: Tensor) -> None:
            if id(param) in targets:
                check_weight(targets[id(param)])

        self._pager.attach(self.model, self._blocks.values(), source, device, check_param)

    @contextmanager
    def running(self) -> Iterator[None]:
        with undisturbed(self.model, self.device), self._pager.running():
            yield
        self._pager.load(None)

    def plan(self, batches: Sequence[InputBatch]) -> BlockOrder:
        """Made once, within `running`."""
        if self._plan is None:
            targets = [] if self._method == "rtn" else list(self.budget.options)
            self._plan = BlockOrder(self.model, self._blocks, targets, batches, self._pager, self._steps)
        return self._plan

    def round(self, batches: Sequence[InputBatch], journal: Journal | None = None) -> RoundedMatrices:
        """Goes on from what the journal has, and adds to it."""
        budget = self.budget
        with self.running():
            if self._method == "rtn":
                return self._round_plainly(journal)
            warn_of_little(budget, sum(batch.tokens for batch in batches))
            plan, options = self.plan(batches), budget.options | budget.tables
            found = measure(
                plan, batches, budget.options, budget.tables, self._steps, self._ranks, journal, budget.rounds_inputs
            )
            damages = {t: dict(zip(options[t], found[t]["damages"].tolist(), strict=True)) for t in found}
            self.formats = formats = budget.spend(damages)
            self._findings = {t: (float(found[t]["curvature"]), damages[t][formats[t]]) for t in found}
            couplings = {
                target: Coupling(own["order"].to(self.device), own["feedback"].to(self.device), float(own["remaining"]))
                for target, own in found.items()
                if "feedback" in own
            }
            rounded = RoundedMatrices(self.formats, journal)
            rounded.add(round_plainly([target for target in budget.outer if target not in found], formats))
            self._round_tables({target: found[target] for target in budget.tables if target in found}, rounded)
            round_blocks(plan, batches, rounded, couplings, self._steps, self._ranks)
            return rounded

    def report(
        self,
        rounded: Mapping[Target, Packed],
        judged: Sequence[InputBatch],
        stored_dtype: Callable[[str], torch.dtype | None] = lambda name: None,
        floats: Mapping[str, Tensor] | None = None,
    ) -> QuantizationReport:
        """`rounded` has the formats that `round` gave. `floats` are new values of other parameters, by name."""
        scores = Scores()
        if judged:
            with self.running():
                plan = self.plan(judged)
                weights = StandIns(self.model, list(self.formats), rounded, self._pager, floats)
                scores = score(plan, weights, judged, self._steps, self._ranks)
        return replace(account(self.model, self.formats, self._findings, stored_dtype), **scores._asdict())

    def _round_tables(self, found: Mapping[Target, Mapping[str, Tensor]], rounded: RoundedMatrices) -> None:
        if found and not rounded.restore(_TABLES, found):
            advance = self._steps("Rounding the embedding", len(found))
            for target, own in found.items():
                factor = Factor(own["order"].to(self.device), own["lower"].to(self.device))
                rounded.add({target: round_table(target, rounded.formats[target], factor, self._ranks)})
                advance()
            rounded.save(_TABLES, list(found))

    def _round_plainly(self, journal: Journal | None) -> RoundedMatrices:
        self.formats = self.budget.outer | self.budget.plain()
        rounded = RoundedMatrices(self.formats, journal)
        rounded.add(round_plainly(list(self.budget.outer), rounded.formats))
        advance = self._steps("Rounding", len(self._blocks))
        owned = by_block(list(self._blocks.values()), list(self.budget.options))
        for index, (block, targets) in enumerate(owned.items()):
            if not rounded.restore(f"block-{index}", targets):
                self._pager.load(block)
                rounded.add(round_plainly(targets, rounded.formats))
                rounded.save(f"block-{index}", targets)
            advance()
        return rounded

    def _steps(self, stage: str, total: int, done: int = 0) -> Callable[[], None]:
        counter = count(done)

        def advance() -> None:
            trim_heap()
            if self._progress is not None:
                self._progress(stage, next(counter), total)

        advance()
        return advance


def _blocks_of(model: nn.Module, budget: Budget) -> dict[str, nn.Module]:
    """A model with no matrix in a block is one itself."""
    blocks = find_blocks(model)
    inside = {module for block in blocks.values() for module in block.modules()}
    return blocks if all(inside.issuperset(target.layers) for target in budget.options) else {"": model}
