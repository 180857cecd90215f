"""Compresses a model to a budget of bits, and writes it with its report. What can be refused is refused first."""

import json
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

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
from shardwise.quant.accounting import account
from shardwise.quant.contents import costs_within, in_blocks, is_plain_format
from shardwise.quant.report import QuantizationReport
from shardwise.quant.restrictions import Restrictions
from shardwise.quant.targets import Target, formats_for, usual_targets, warn_of_floats, with_fixed_weights
from shardwise.recipes.quantize.flags import QuantizeFlags
from shardwise.storage.durable import writing


@dataclass(frozen=True)
class Quantize:
    request: QuantizeFlags
    scratch: Path
    data: Corpus | None
    held_out: Corpus | None

    def __call__(self, report: Report) -> dict[str, Any]:
        request = self.request
        output = QuantizedOutput(request.out, request.format, request.overwrite)
        output.check()
        source = find_model(request.model)
        companions, model = self._companions(source, report), with_fixed_weights(build_model(source, None))
        if source.adapter is not None:
            report(Note(f"Quantizing {source.description}, merged."))
        targets = usual_targets(model)
        restrictions = restrictions_for(request.format, model, targets)
        output.check_model(model, companions)
        with closing(open_weights(model, source)) as weights:
            before, has_text = _stored_bytes(model, weights), bool(request.data or request.held_out)
            if has_text and weights.is_quantized:
                raise ModelError(
                    f"{request.model} is quantized already, and its errors would add up. Start from the model in "
                    "floats, or score this one with `shardwise eval`."
                )
            formats = {} if request.calibrates else self._plain_formats(model, targets, restrictions, report)
            self._check_not_rounded_twice(model, weights, formats)
            if weights.transforms:  # as from_pretrained leaves them: other programs get the names of the source's files
                vars(model)["_weight_conversions"] = weights.transforms
            if has_text:
                from shardwise.recipes.quantize.calibrated import Texts, quantize_in_memory

                texts = Texts(self.data, self.held_out, self.scratch)
                outcome = quantize_in_memory(request, source, model, weights, companions, output, texts, report)
            else:
                report(Progress("Reading the model"))
                output = output.of(model, weights)
                warn_of_floats(model, formats)
                exported = from_weights(model, weights, formats)
                stage = Stage("Quantizing", len(exported.tensors), report)
                for name, (spec, make) in exported.tensors.items():
                    exported.tensors[name] = LazyTensor(spec, partial(_counted, make, stage))
                output.write(exported, companions)
                outcome = account(model, formats, stored_dtype=weights.stored_dtype)
        report(Progress("Drawing the report"))
        outcome = replace(outcome, bytes_before=before, bytes_after=output.weights.stat().st_size)
        return {"path": str(output.path)} | _publish(outcome, *output.reports)

    def _plain_formats(
        self, model: Any, targets: list[Target], restrictions: Restrictions, report: Report
    ) -> dict[Target, Format]:
        """One width for all of the blocks' matrices, in symmetric groups of 32."""
        targets = [target for target in targets if restrictions.formats(target) != ()]
        inner, budget = in_blocks(model, targets), self.request.bits
        allowed = restrictions.formats(inner[0]) if inner else None
        plain = {each.bits: each for each in allowed or map(Format, range(2, 9)) if is_plain_format(each)}
        bits, costs = costs_within(budget, inner, plain)
        note = f"The widest codes within --bits {budget:g} have {bits} bits: {costs[bits]:.4g} a weight with scales."
        if wider := [each for each in costs if each > bits and round(costs[bits], 4) < budget]:
            note += f" For {wider[0]} bits, give --bits {round(costs[wider[0]], 4):g}."
        report(Note(note))
        outer = {target: 8 if target.is_side_table else self.request.embedding_bits or 8 for target in targets}
        return {target: Format(width) for target, width in outer.items()} | dict.fromkeys(inner, plain[bits])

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
        if request.data or request.held_out:
            raise ModelError(f"The text must be turned into tokens, and {remedy}")
        if request.format == "gguf":
            raise ModelError(f"GGUF holds a tokenizer too, and {remedy}")
        report(Note(f"The result will take token ids only: {remedy}"))
        return own


def _publish(outcome: QuantizationReport, listing: Path, picture: Path) -> dict[str, Any]:
    """Writes the report beside the model, and returns its main figures."""
    content = asdict(outcome, dict_factory=lambda pairs: {key: _finite(value) for key, value in pairs})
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


def _stored_bytes(model: Any, weights: Weights) -> int:
    total = 0
    for slot in model_tensors(model):
        if (packed := weights.packed(slot.names[0])) is not None:
            total += packed[0].nbytes
        elif (dtype := weights.stored_dtype(slot.names[0])) is not None:
            total += slot.tensor.numel() * dtype.itemsize
    return total
