"""The way of `shardwise quantize` that has text: the model is loaded whole, and run on it."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardwise.comm.world import choose_device
from shardwise.data.corpus import Corpus
from shardwise.data.excerpts import SCORED_TOKENS, Rows, documents_in, hold_out, ids_of, sample_marked
from shardwise.data.marks import ID_MASK, TARGET, Marked, count_targets
from shardwise.errors import DataError
from shardwise.export.output import QuantizedOutput, restrictions_for
from shardwise.export.sources.packed import from_packed
from shardwise.launch.events import Note, Progress, Report, Stage
from shardwise.loading import Weights, activation_dtype, build_model, open_weights
from shardwise.materialize import materialize_buffers, replace_data
from shardwise.models import Companions, ModelSource
from shardwise.quant.calibrated import QuantizeSettings, check, run
from shardwise.quant.calibrated.predictions import is_causal
from shardwise.quant.calibrated.settings import check_amount
from shardwise.quant.report import QuantizationReport
from shardwise.quant.targets import with_fixed_weights
from shardwise.recipes.evaluate.request import EVAL_SEQ_LEN
from shardwise.recipes.quantize.flags import SEQ_LEN, TOKENS, QuantizeFlags
from shardwise.recipes.tokenizing import check_ids, row_length, rows_to_score


class Texts(NamedTuple):
    data: Corpus | None
    held_out: Corpus | None
    scratch: Path


def quantize_in_memory(
    request: QuantizeFlags,
    source: ModelSource,
    blank: Any,
    weights: Weights,
    companions: Companions,
    output: QuantizedOutput,
    texts: Texts,
    report: Report,
) -> QuantizationReport:
    """`blank` is the model on meta."""
    restrict = partial(restrictions_for, request.format)
    settings = QuantizeSettings(request.bits, request.method, restrict, request.embedding_bits or 8)
    check(blank, settings)
    report(Progress("Reading the text"))
    calibration, scored = _rows(request, blank, companions.tokenizer(), texts, report)
    check_amount(settings, tokens := sum(map(len, calibration)))
    if request.calibrates:
        report(Note(f"Calibrating on {tokens:,} tokens, prompts included."))
    if blank.get_output_embeddings() is None:
        scored = []
        report(Note(f"{type(blank).__name__} predicts no tokens, so there is no perplexity or KL to report."))
    else:
        count = sum(map(count_targets, scored))
        report(Note(f"Scoring {count:,} predicted tokens, as `eval` does: those of texts, and the replies of chats."))
    model = _load(source, report)
    model._weight_conversions = getattr(blank, "_weight_conversions", None)
    output = output.of(model)
    outcome = run(
        model,
        settings,
        _batches(calibration) if request.calibrates else None,
        lambda stage, done, total: report(Progress(stage, done, total)),
        list(_scored_batches(scored, is_causal(model))) or None,
        weights.stored_dtype,
    )
    report(Progress("Writing"))
    output.write(from_packed(model, blank.dtype), companions)
    return outcome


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


def _scored_batches(documents: list[Marked], causal: bool) -> Iterator[dict[str, Tensor]]:
    """Each document has a row of its own. Those of similar lengths are padded together."""
    for _, alike in groupby(sorted(documents, key=len), key=lambda each: len(each).bit_length()):
        rows = pad_sequence(
            [torch.from_numpy(each.astype(np.int64)) for each in alike], batch_first=True, padding_value=-1
        )
        is_real, ids = rows[:, 1:] >= 0, rows.clamp(min=0) & int(ID_MASK)
        labels = ids[:, 1:].where(is_real & (rows[:, 1:] & int(TARGET) != 0), -100)
        yield {"input_ids": ids[:, :-1]} | ({"shift_labels": labels} if causal else {"attention_mask": is_real.long()})


def _load(source: ModelSource, report: Report) -> Any:
    device = choose_device()
    model = with_fixed_weights(build_model(source, activation_dtype(device)))
    params = dict(model.named_parameters())
    with closing(open_weights(model, source)) as weights:
        materialize_buffers(model, weights, device)
        stage = Stage("Loading the model", len(params), report)
        for key, param in params.items():
            data = weights.read(key, param.shape, param.dtype, device)
            replace_data(param.requires_grad_(False), data)
            stage.advance(1)
    return model
