"""The way of `shardwise quantize` that has text: the model runs on it, a block at a time from its files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardwise.comm.world import choose_device
from shardwise.data.corpus import Corpus
from shardwise.data.excerpts import SCORED_TOKENS, Rows, documents_in, hold_out, ids_of, sample_marked
from shardwise.data.marks import ID_MASK, TARGET, Marked, count_targets
from shardwise.errors import ConfigError, DataError
from shardwise.export.model import ExportedModel, LazyTensor
from shardwise.export.output import QuantizedOutput, restrictions_for
from shardwise.export.sources.packed import from_weights
from shardwise.formats import Format, Packed
from shardwise.launch.events import Note, Progress, Report
from shardwise.loading import Weights, activation_dtype, build_model, open_weights
from shardwise.loading.digest import digest_of
from shardwise.models import Companions, ModelSource
from shardwise.quant.calibrated import Quantizer, QuantizeSettings, check
from shardwise.quant.calibrated.batches import read_batches
from shardwise.quant.calibrated.predictions import is_causal
from shardwise.quant.calibrated.settings import check_amount
from shardwise.quant.calibrated.streaming import Journal, Ranks, open_journal
from shardwise.quant.report import QuantizationReport
from shardwise.quant.targets import Target, find_targets, with_fixed_weights
from shardwise.recipes.evaluate.request import EVAL_SEQ_LEN
from shardwise.recipes.quantize.flags import RECOVER_TOKENS, SEQ_LEN, TOKENS, QuantizeFlags
from shardwise.recipes.quantize.recover import Recovery, RescaledMatrices
from shardwise.recipes.quantize.recover_text import RecoveryText, read_text
from shardwise.recipes.tokenizing import check_ids, row_length, rows_to_score


class Texts(NamedTuple):
    data: Corpus | None
    held_out: Corpus | None
    scratch: Path


class Calibrated(NamedTuple):
    outcome: QuantizationReport
    exported: ExportedModel  # it reads the journal


@dataclass(frozen=True)
class Calibration:
    request: QuantizeFlags
    source: ModelSource
    blank: Any  # the model on meta
    weights: Weights  # of that
    ranks: Ranks
    report: Report

    @property
    def settings(self) -> QuantizeSettings:
        request = self.request
        restrict = partial(restrictions_for, request.format)
        return QuantizeSettings(request.bits, request.method, restrict, request.embedding_bits)

    def read(self, companions: Companions, texts: Texts) -> tuple[Rows, Rows]:
        """The rows to calibrate on, and the marked documents to score. Refuses what it can first."""
        request, blank, report = self.request, self.blank, self.report
        check(blank, self.settings)
        report(Progress("Reading the text"))
        calibration, scored = _rows(request, blank, companions.tokenizer(), texts, report)
        check_amount(self.settings, tokens := sum(map(len, calibration)))
        if request.calibrates:
            report(Note(f"Calibrating on {tokens:,} tokens, prompts included."))
        if blank.get_output_embeddings() is None:
            report(Note(f"{type(blank).__name__} predicts no tokens, so there is no perplexity or KL to report."))
            return calibration, []
        count = sum(count_targets(each[1:]) for each in scored)
        report(Note(f"Scoring {count:,} predicted tokens, as `eval` does: those of texts, and the replies of chats."))
        return calibration, [each.tolist() for each in scored]

    def read_for_recovery(self, companions: Companions, texts: Texts, scored: Rows) -> RecoveryText:
        request, config = self.request, self.blank.config
        if not is_causal(self.blank):
            raise ConfigError(f"--recover is for causal language models, and not {type(self.blank).__name__}. Drop it.")
        assert texts.data is not None
        size = request.recover_tokens or RECOVER_TOKENS, row_length(config, request.model, request.seq_len, SEQ_LEN)
        text = read_text(texts.data, companions.tokenizer(), request.recover, *size, scored, self.ranks.size)
        largest = max(text.opening or 0, *map(max, text.rows))
        check_ids(config, request.model, largest, "Give the model's own with --tokenizer.")
        return text

    @contextmanager
    def journal(self, output: QuantizedOutput, rows: Rows) -> Iterator[Journal]:
        """Collective. Its key has all that the rounded weights depend on, and so not the number of ranks."""
        request = self.request
        asked = request.bits, request.method, request.format, request.embedding_bits
        facts = version("shardwise"), choose_device().type, output.origin, digest_of(self.source, weights=False)
        key = xxhash.xxh3_128_hexdigest(json.dumps([facts, asked, rows]).encode())
        with open_journal(output.unfinished, key, self.ranks) as journal:
            if journal.entries:
                self.report(Note(f"Going on from the work that is saved in {journal.folder}."))
            elif journal.is_fresh_start:
                self.report(Note(f"Starting anew: the work in {journal.folder} was for another model, text or flags."))
            yield journal

    def run(self, rows: Rows, scored: Rows, journal: Journal, text: Sequence[Any] | None) -> Calibrated:
        """Collective. `text` has the fields of a `RecoveryText`, if there is to be a recovery."""
        self.report(Progress("Opening the model"))
        model = with_fixed_weights(build_model(self.source, activation_dtype(device := choose_device())))
        with closing(open_weights(model, self.source)) as weights:
            quantizer = Quantizer(model, self.settings, lambda *step: self.report(Progress(*step)), self.ranks)
            quantizer.stream_from(weights, device)
            batches = read_batches(model, _batches(rows), "calibration", device)
            judged = read_batches(model, _scored_batches(scored, is_causal(model)), "evaluation", device)
            rounded: Mapping[Target, Packed] = quantizer.round(batches, journal)
            floats: dict[str, Tensor] = {}  # new values of tensors that are not rounded
            if text is not None:
                recovery = Recovery(self.source, self.request.recover, RecoveryText(*text), journal, self.report)
                gains, floats = recovery.run(rounded, quantizer.curvatures)
                rounded = RescaledMatrices(rounded, gains)
            outcome = quantizer.report(rounded, judged, self.weights.stored_dtype, floats)
        return Calibrated(outcome, self._exported(quantizer.formats, rounded, floats))

    def _exported(
        self, formats: Mapping[Target, Format], rounded: Mapping[Target, Packed], floats: Mapping[str, Tensor]
    ) -> ExportedModel:
        """What is neither rounded nor in `floats` comes from the model's files."""
        ours = {target.name: target for target in formats}
        theirs = {each: formats[ours[each.name]] for each in find_targets(self.blank) if each.name in ours}
        tensors = (exported := from_weights(self.blank, self.weights, theirs)).tensors
        for name, target in ours.items():
            tensors[name] = LazyTensor(tensors[name].spec, partial(_on_host, rounded, target))
        for name, values in floats.items():
            tensors[name] = LazyTensor.of(values.to(tensors[name].spec.dtype))
        return exported


def _on_host(rounded: Mapping[Target, Packed], target: Target) -> Packed:
    return rounded[target].map(Tensor.cpu)


def _rows(
    request: QuantizeFlags, model: Any, tokenizer: Any, texts: Texts, report: Report
) -> tuple[Rows, list[Marked]]:
    """The rows to calibrate on, and the documents to score."""
    calibration, scored = Rows(), list[Marked]()
    if request.calibrates and (data := texts.data):
        seq_len = row_length(model.config, request.model, request.seq_len, SEQ_LEN)
        if not (calibration := sample_marked(data, tokenizer, request.tokens or TOKENS, seq_len)):
            raise DataError(f"{data.name} has too little text: not even two tokens. Give a longer file.")
        if texts.held_out is None:
            calibration, held = hold_out(calibration)
            scored = documents_in(held)
    if not scored:
        corpus = texts.held_out or texts.data
        assert corpus is not None
        if request.calibrates and texts.held_out is None:
            report(Note("The held-out tokens hold no reply, so the file's first are scored. --held-out avoids that."))
        seq_len = row_length(model.config, request.model, request.seq_len, EVAL_SEQ_LEN)
        count = SCORED_TOKENS if request.calibrates else request.tokens or SCORED_TOKENS
        file = rows_to_score(corpus, tokenizer, seq_len, texts.scratch, report, count)
        scored = documents_in(np.array(file.open()))
    calibration = ids_of(calibration)
    largest = max([*map(max, calibration), *(int((each & ID_MASK).max()) for each in scored)], default=0)
    check_ids(model.config, request.model, largest, "Give the model's own with --tokenizer.")
    return calibration, scored


def _batches(rows: Rows) -> list[dict[str, Tensor]]:
    return [{"input_ids": torch.tensor(list(alike))} for _, alike in groupby(rows, key=len)]


def _scored_batches(documents: Rows, causal: bool) -> Iterator[dict[str, Tensor]]:
    """Each document has a row of its own. Those of similar lengths are padded together."""
    for _, alike in groupby(sorted(documents, key=len), key=lambda each: len(each).bit_length()):
        rows = pad_sequence([torch.tensor(each) for each in alike], batch_first=True, padding_value=-1)
        is_real, ids = rows[:, 1:] >= 0, rows.clamp(min=0) & int(ID_MASK)
        labels = ids[:, 1:].where(is_real & (rows[:, 1:] & int(TARGET) != 0), -100)
        yield {"input_ids": ids[:, :-1]} | ({"shift_labels": labels} if causal else {"attention_mask": is_real.long()})
