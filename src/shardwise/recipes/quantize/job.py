"""Compresses a model to a budget of bits, and writes it with its report. What can be refused is refused first."""

import json
import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from shardwise.comm import get_mesh
from shardwise.data.corpus import Corpus
from shardwise.errors import ConfigError, ModelError
from shardwise.export.model import LazyTensor
from shardwise.export.output import QuantizedOutput, restrictions_for
from shardwise.export.sources.packed import from_weights
from shardwise.formats import Format
from shardwise.launch.events import Note, Progress, Report, Stage
from shardwise.loading import Weights, build_model, find_model, open_weights
from shardwise.materialize.model_tensors import model_tensors
from shardwise.models import Companions, ModelSource
from shardwise.quant.accounting import account, without
from shardwise.quant.calibrated.budget import Budget
from shardwise.quant.calibrated.streaming import ALONE, Ranks
from shardwise.quant.contents import bits_per_weight
from shardwise.quant.report import QuantizationReport
from shardwise.quant.targets import Target, formats_for, usual_targets, warn_of_floats, with_fixed_weights
from shardwise.recipes.quantize.calibrated import Calibration, Texts
from shardwise.recipes.quantize.flags import QuantizeFlags
from shardwise.storage.durable import writing


@dataclass(frozen=True)
class Quantize:
    request: QuantizeFlags
    scratch: Path
    data: Corpus | None
    held_out: Corpus | None
    ranks: int

    def __call__(self, report: Report) -> dict[str, Any]:
        request, ranks = self.request, Ranks(get_mesh()) if self.ranks > 1 else ALONE
        output = QuantizedOutput(request.out, request.format, request.overwrite)
        with ExitStack() as stack:
            with ranks.together("preparing to quantize"):
                output.check()
                source = find_model(request.model)
                companions, model = self._companions(source, report), with_fixed_weights(build_model(source, None))
                if source.adapter is not None:
                    report(Note(f"Quantizing {source.description}, merged."))
                restrictions_for(request.format, model, targets := usual_targets(model))
                output.check_model(model, companions)
                weights = stack.enter_context(closing(open_weights(model, source)))
                self._check_in_floats(weights)
                formats = {} if request.calibrates else self._plain_formats(model, report)
                self._check_not_rounded_twice(model, weights, formats)
                if weights.transforms:  # as from_pretrained leaves them: other programs get the source's own names
                    vars(model)["_weight_conversions"] = weights.transforms
                calibration, rows, text = Calibration(request, source, model, weights, ranks, report), None, None
                if not ranks.rank:
                    texts = Texts(self.data, self.held_out, self.scratch)
                    rows = calibration.read(companions, texts) if request.has_text else None
                    if rows and request.recover:
                        text = calibration.read_for_recovery(companions, texts, rows[1])
                    reading = Stage("Reading the model", sum(each.numel() for each in model.parameters()), report)
                    output = output.of(model, weights, reading.advance)
            output, journal = replace(output, origin=ranks.from_first(output.origin)), None
            if request.has_text:
                calibrated, scored = ranks.from_first(rows)
                journal = stack.enter_context(calibration.journal(output, calibrated))
                with ranks.together("quantizing"):
                    outcome, exported = calibration.run(calibrated, scored, journal, ranks.from_first(text))
            else:
                outcome = account(model, formats, stored_dtype=weights.stored_dtype)
                exported = from_weights(model, weights, formats)
            if ranks.rank:
                return {}
            names = {matrix.name for matrix in outcome.matrices}
            warn_of_floats(model, [target for target in targets if target.name in names])
            stage = Stage("Writing" if request.has_text else "Quantizing", len(exported.tensors), report)
            for name, (spec, make) in exported.tensors.items():
                exported.tensors[name] = LazyTensor(spec, partial(_counted, make, stage))
            output.write(exported, companions)
            report(Progress("Drawing the report"))
            if unwritten := output.left_out(model):
                outcome = without(outcome, model, unwritten)
            before, after = _stored_bytes(model, weights, unwritten), output.weights.stat().st_size
            outcome = replace(outcome, bytes_before=before, bytes_after=after)
            result = {"path": str(output.path)} | _publish(outcome, *output.reports)
            if journal is not None:
                journal.remove()
            return result

    def _check_in_floats(self, weights: Weights) -> None:
        if self.request.has_text and weights.is_quantized:
            raise ModelError(
                f"{self.request.model} is quantized already, and its errors would add up. Start from the model in "
                "floats, or score this one with `shardwise eval`."
            )

    def _plain_formats(self, model: Any, report: Report) -> dict[Target, Format]:
        """One width for all of the blocks' matrices, as far as the format has it for them."""
        request, restrict = self.request, partial(restrictions_for, self.request.format)
        budget = Budget(model, request.bits, restrict, request.embedding_bits, is_plain=True)
        (usual, _), cost = Counter((inner := budget.plain()).values()).most_common()[0], bits_per_weight(inner)
        note = (
            f"The widest codes within --bits {request.bits:g} have {usual.bits} bits: {cost:.4g} a weight with scales."
        )
        wider = [each for options in budget.options.values() for each in options if each.bits > usual.bits]
        if wider and round(cost, 4) < request.bits:
            next_format = min(wider, key=lambda each: each.bits_per_weight)
            needed = bits_per_weight(budget.plain_up_to(next_format.bits_per_weight))
            note += f" For {next_format.bits} bits, give --bits {math.ceil(1e4 * needed) / 1e4:g}."
        report(Note(note))
        return budget.outer | inner

    def _check_not_rounded_twice(self, model: Any, weights: Weights, formats: dict[Target, Format]) -> None:
        stored = {target.name: format for target, format in formats_for(model, None, weights).items()}
        for target, format in formats.items():
            if (own := stored.get(target.name, format)) == replace(format, positive=False) != format:
                raise ConfigError(
                    f"{self.request.model} is quantized already, with negative scales that vLLM misreads. Start from "
                    "the floating-point model."
                )
            if own != format:
                raise ConfigError(
                    f"{self.request.model} is quantized already, and its {target.name} has {own.bits_per_weight:g} "
                    f"bits a weight, not {format.bits_per_weight:g}. Ask for the same, or start from the "
                    "floating-point model."
                )

    def _companions(self, source: ModelSource, report: Report) -> Companions:
        request, own = self.request, source.companions
        if request.tokenizer is not None:
            (given := find_model(request.tokenizer, weights=False).companions).tokenizer()
            return Companions(given.name, (*given.folders, *own.folders))  # a processor may still be the model's
        if own.has_tokenizer:
            return own
        remedy = f"{request.model} comes with no tokenizer. Give one with --tokenizer MODEL."
        if request.has_text:
            raise ModelError(f"The text must be turned into tokens, and {remedy}")
        if request.format == "gguf":
            raise ModelError(f"GGUF holds a tokenizer too, and {remedy}")
        report(Note(f"The result will take token ids only: {remedy}"))
        return own


def _publish(outcome: QuantizationReport, listing: Path, picture: Path) -> dict[str, Any]:
    """Writes the report beside the model, and returns its main figures."""
    content = asdict(outcome, dict_factory=lambda pairs: {key: _finite(value) for key, value in pairs})
    content["bits_per_weight_in_all"] = outcome.bits_per_weight_in_all
    lists = {key: content.pop(key) for key in ("matrices", "floats")}
    whole = content | lists | {"different_groups": outcome.moq_groups()}
    with writing(listing):
        listing.write_text(json.dumps(whole, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    outcome.save_picture(picture)
    content["bytes"] = content.pop("bytes_after")
    return content | {"report": str(listing), "picture": str(picture), "table": str(outcome)}


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _counted(make: Callable[[], Any], stage: Stage) -> Any:
    stage.advance(1)
    return make()


def _stored_bytes(model: Any, weights: Weights, unwritten: set[str]) -> int:
    total = 0
    for slot in (each for each in model_tensors(model) if each.names[0] not in unwritten):
        if (packed := weights.packed(slot.names[0])) is not None:
            total += packed[0].nbytes
        elif (dtype := weights.stored_dtype(slot.names[0])) is not None:
            total += slot.tensor.numel() * dtype.itemsize
    return total
