"""Rounds a model to a budget of bits, one matrix at a time, and writes it as a folder or as GGUF."""

import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shardwise.checkpoint.offline_export import TOKENIZER_FILES
from shardwise.errors import ConfigError, ModelError
from shardwise.formats import Format
from shardwise.infer.weights import Weights, build_model, open_weights
from shardwise.infer.weights.locating import locate
from shardwise.quant.contents import Item, bits_per_weight, contents_of, costs_within, in_blocks
from shardwise.quant.targets import Target, find_targets, formats_for, warn_of_floats
from shardwise.quant.writing import check_destination, write_folder
from shardwise.recipes.events import Note, Progress, Report, Stage
from shardwise.recipes.pretrained import Pretrained
from shardwise.storage import resolve_folder

_TOKENIZER_FILES = (*TOKENIZER_FILES, "additional_chat_templates/*.jinja")
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")


@dataclass(frozen=True)
class Quantize:
    model: str
    bits: float
    out: Path
    gguf: bool = False
    embedding_bits: int = 8  # of the matrices outside the blocks
    tokenizer: str | None = None

    def __call__(self, report: Report) -> dict[str, Any]:
        report(Progress("Finding the model"))
        if not self.gguf:
            check_destination(self.out)
        tokenizer, model = self._find_tokenizer(), build_model(self.model, None)
        if tokenizer is None:
            remedy = f"{self.model} comes with no tokenizer. Give one with --tokenizer MODEL."
            if self.gguf:
                raise ModelError(f"GGUF holds a tokenizer too, and {remedy}")
            report(Note(f"The result will take token ids only: {remedy}"))
        with closing(open_weights(model, self.model)) as weights:
            targets = find_targets(model)
            inner = in_blocks(model, targets)
            formats = self._formats(targets, inner, report)
            self._check_not_rounded_twice(model, weights, formats)
            warn_of_floats(model, formats)
            items = contents_of(model, weights, formats)
            stage = Stage("Quantizing", len(items), report)
            items = {name: Item(spec, partial(_counted, make, stage)) for name, (spec, make) in items.items()}
            path, size = self._write(model, tokenizer, items)
        return {
            "bits_per_weight": bits_per_weight({target: formats[target] for target in inner}),
            "bytes": size,
            "code_bits": formats[inner[0]].bits,
            "path": str(path),
        }

    def _formats(self, targets: list[Target], inner: list[Target], report: Report) -> dict[Target, Format]:
        widths: Any = range(2, 9)
        if self.gguf:
            from shardwise.quant.gguf import WIDTHS as widths
        bits, costs = costs_within(self.bits, inner, widths)
        note = f"The widest codes within --bits {self.bits:g} have {bits} bits: {costs[bits]:.4g} a weight with scales."
        if wider := [each for each in costs if each > bits and round(costs[bits], 4) < self.bits]:
            note += f" For {wider[0]} bits, give --bits {round(costs[wider[0]], 4):g}."
        report(Note(note))
        outer = {target: 8 if target.is_side_table else self.embedding_bits for target in targets}
        return {target: Format(width) for target, width in (outer | dict.fromkeys(inner, bits)).items()}

    def _check_not_rounded_twice(self, model: Any, weights: Weights, formats: dict[Target, Format]) -> None:
        stored = {target.name: format for target, format in formats_for(model, None, weights).items()}
        for target, format in formats.items():
            if (own := stored.get(target.name, format)) != format:
                raise ConfigError(
                    f"{self.model} is quantized already, and its {target.name} has {own.bits_per_weight:g} bits a "
                    f"weight, not {format.bits_per_weight:g}. Ask for the same, or start from the floating-point model."
                )

    def _find_tokenizer(self) -> Pretrained | None:
        if self.tokenizer is not None:
            (given := Pretrained(self.tokenizer, resolve_folder(self.tokenizer, weights=False))).tokenizer()
            return given
        kind, path = locate(self.model)
        places = [path if path.is_dir() else path.parent]
        if kind == "training":  # Hugging Face's Trainer puts it beside the tag, and `shardwise train` in model/
            above = path.absolute().parents[:2]
            places += [above[0], *(folder / "model" for folder in above)]
        holders = (place for place in places if any(any(place.glob(pattern)) for pattern in _VOCABULARIES))
        return next((Pretrained(self.model, place) for place in holders), None)

    def _write(self, model: Any, tokenizer: Pretrained | None, items: dict[str, Item]) -> tuple[Path, int]:
        if self.gguf and tokenizer is not None:
            from shardwise.quant.gguf import write_gguf

            path = self.out if self.out.suffix == ".gguf" and not self.out.is_dir() else self.out / "model.gguf"
            return path, write_gguf(path, model, tokenizer.tokenizer(), items)
        small_files = partial(_write_small_files, model, None if tokenizer is None else tokenizer.folder)
        return self.out, write_folder(self.out, items, small_files, (*_TOKENIZER_FILES, "generation_config.json"))


def _counted(make: Callable[[], Any], stage: Stage) -> Any:
    stage.advance(1)
    return make()


def _write_small_files(model: Any, tokenizer: Path | None, folder: Path) -> None:
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(folder / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        for path in {path for pattern in _TOKENIZER_FILES for path in tokenizer.glob(pattern) if path.is_file()}:
            (copy := folder / path.relative_to(tokenizer)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
