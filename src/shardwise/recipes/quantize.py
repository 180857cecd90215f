"""Compresses a model to a budget of bits, and writes it with its report. What can be refused is refused first."""

import json
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from shardwise.errors import ConfigError, ModelError
from shardwise.formats import UNIT, Format
from shardwise.loading import Weights, build_model, find_model, open_weights
from shardwise.materialize.slots import slots_of
from shardwise.models import Companions
from shardwise.policy import find_blocks
from shardwise.quant.contents import Item, bits_per_weight, contents_of, costs_within, in_blocks
from shardwise.quant.report import MatrixReport, QuantizationReport
from shardwise.quant.restrictions import Restrictions, restrictions_for
from shardwise.quant.saving import check_out, report_paths, write
from shardwise.quant.targets import Target, find_targets, formats_for, warn_of_floats
from shardwise.recipes.events import Note, Progress, Report, Stage
from shardwise.recipes.quantize_request import QuantizeRequest
from shardwise.storage.safetensors import writing


@dataclass(frozen=True)
class Quantize:
    request: QuantizeRequest

    def __call__(self, report: Report) -> dict[str, Any]:
        request = self.request
        check_out(request.out, request.format)
        tokenizer, model = self._find_tokenizer(report), build_model(request.model, None)
        folder, targets = None if tokenizer is None else tokenizer.tokenizer_folder, find_targets(model)
        restrictions = restrictions_for(request.format, model, targets)
        check_out(request.out, request.format, model, folder)
        with closing(open_weights(model, request.model)) as weights:
            before = _stored_bytes(model, weights)
            if tokenizer is not None and (request.data or request.held_out):
                from shardwise.recipes.quantize_measured import quantize_in_memory

                if weights.is_quantized:
                    raise ModelError(
                        f"{request.model} is quantized already, and its errors would add up. Start from the model in "
                        "floats, or score this one with `shardwise eval`."
                    )
                if not request.calibrates:
                    self._plain_formats(model, targets, restrictions, report)
                outcome, path, size = quantize_in_memory(request, model, tokenizer, report)
            else:
                formats = self._plain_formats(model, targets, restrictions, report)
                self._check_not_rounded_twice(model, weights, formats)
                warn_of_floats(model, formats)
                items = contents_of(model, weights, formats)
                stage = Stage("Quantizing", len(items), report)
                items = {name: Item(spec, partial(_counted, make, stage)) for name, (spec, make) in items.items()}
                path, size = write(model, items, request.out, request.format, folder)
                outcome = _outcome_of(model, formats)
        report(Progress("Drawing the report"))
        return {"path": str(path)} | self._publish(replace(outcome, bytes_before=before, bytes_after=size))

    def _plain_formats(
        self, model: Any, targets: list[Target], restrictions: Restrictions, report: Report
    ) -> dict[Target, Format]:
        """One width for all of the blocks' matrices, in symmetric groups of 32."""
        targets = [target for target in targets if restrictions.formats(target) != ()]
        inner, budget = in_blocks(model, targets), self.request.bits
        allowed = restrictions.formats(inner[0]) if inner else None
        widths = range(2, 9) if allowed is None else [each.bits for each in allowed if each.group_size == UNIT]
        bits, costs = costs_within(budget, inner, widths)
        note = f"The widest codes within --bits {budget:g} have {bits} bits: {costs[bits]:.4g} a weight with scales."
        if wider := [each for each in costs if each > bits and round(costs[bits], 4) < budget]:
            note += f" For {wider[0]} bits, give --bits {round(costs[wider[0]], 4):g}."
        report(Note(note))
        outer = {target: 8 if target.is_side_table else self.request.embedding_bits or 8 for target in targets}
        return {target: Format(width) for target, width in (outer | dict.fromkeys(inner, bits)).items()}

    def _check_not_rounded_twice(self, model: Any, weights: Weights, formats: dict[Target, Format]) -> None:
        stored = {target.name: format for target, format in formats_for(model, None, weights).items()}
        for target, format in formats.items():
            if (own := stored.get(target.name, format)) != format:
                raise ConfigError(
                    f"{self.request.model} is quantized already, and its {target.name} has {own.bits_per_weight:g} "
                    f"bits a weight, not {format.bits_per_weight:g}. Ask for the same, or start from the "
                    "floating-point model."
                )

    def _find_tokenizer(self, report: Report) -> Companions | None:
        request = self.request
        if request.tokenizer is not None:
            (given := find_model(request.tokenizer, weights=False).companions).tokenizer()
            return given
        if (own := find_model(request.model).companions).has_tokenizer:
            return own
        remedy = f"{request.model} comes with no tokenizer. Give one with --tokenizer MODEL."
        if request.data or request.held_out:
            raise ModelError(f"The text must be turned into tokens, and {remedy}")
        if request.format == "gguf":
            raise ModelError(f"GGUF holds a tokenizer too, and {remedy}")
        report(Note(f"The result will take token ids only: {remedy}"))
        return None

    def _publish(self, outcome: QuantizationReport) -> dict[str, Any]:
        """Writes the report beside the model, and returns its main figures."""
        listing, picture = report_paths(self.request.out, self.request.format)
        content = asdict(outcome, dict_factory=lambda pairs: {key: _finite(value) for key, value in pairs})
        matrices = content.pop("matrices")
        whole = content | {"matrices": matrices, "different_groups": outcome.moq_groups()}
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
    for slot in slots_of(model):
        if (packed := weights.packed(slot.names[0])) is not None:
            total += packed[0].nbytes
        elif (dtype := weights.stored_dtype(slot.names[0])) is not None:
            total += slot.tensor.numel() * dtype.itemsize
    return total


def _outcome_of(model: Any, formats: dict[Target, Format]) -> QuantizationReport:
    """Without the sizes."""
    blocks = {module: name for name, block in find_blocks(model).items() for module in block.modules()}
    matrices = tuple(
        MatrixReport(
            target.name,
            blocks.get(target.layers[0]),
            target.shape,
            **vars(format),
            bits_per_weight=bits_per_weight({target: format}),
        )
        for target, format in formats.items()
    )
    inner = {target: formats[target] for target in in_blocks(model, list(formats))}
    return QuantizationReport(matrices, bits_per_weight(inner), 0, 0)
