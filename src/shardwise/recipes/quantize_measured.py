"""The way of `shardwise quantize` that has text: the model is loaded whole, and run on it."""

from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.world import choose_device
from shardwise.errors import DataError, ModelError
from shardwise.layout import Box, Piece
from shardwise.loading import activation_dtype, build_model, open_weights
from shardwise.materialize import materialize_buffers, replace_data
from shardwise.models import Companions
from shardwise.quant.calibrated import Settings, check, run
from shardwise.quant.calibrated.settings import check_amount
from shardwise.quant.report import QuantizationReport
from shardwise.quant.saving import save
from shardwise.recipes.events import Note, Progress, Report, Stage
from shardwise.recipes.pretrained import row_length
from shardwise.recipes.quantize_request import SCORED_TOKENS, SEQ_LEN, TOKENS, QuantizeRequest
from shardwise.recipes.quantize_rows import Rows, hold_out, sample_rows


def quantize_in_memory(
    request: QuantizeRequest, blank: Any, source: Companions, report: Report
) -> tuple[QuantizationReport, Path, int]:
    """`blank` is the model on meta, and `source` has its tokenizer. Returns the report, the place and the bytes."""
    settings = Settings(request.bits, request.method, request.format, request.embedding_bits or 8)
    check(blank, settings)
    report(Progress("Reading the text"))
    calibration, scored = _rows(request, blank, source.tokenizer())
    check_amount(settings, tokens := sum(map(len, calibration)))
    if request.calibrates:
        report(Note(f"Calibrating on {tokens:,} tokens, and scoring on {sum(map(len, scored)):,} others."))
    model = _load(request.model, report)
    predicts = model.get_output_embeddings() is not None
    if not predicts:
        report(Note(f"{type(model).__name__} predicts no tokens, so there is no perplexity or KL to report."))
    outcome = run(
        model,
        settings,
        _batches(calibration) if request.calibrates else None,
        lambda stage, done, total: report(Progress(stage, done, total)),
        _batches(scored) if predicts else None,
    )
    report(Progress("Writing"))
    return outcome, *save(model, request.out, request.format, source.tokenizer_folder, blank.dtype)


def _rows(request: QuantizeRequest, model: Any, tokenizer: Any) -> tuple[Rows, Rows]:
    """Those to calibrate on, and those to score."""
    seq_len = row_length(model.config, request.model, request.seq_len, SEQ_LEN)
    size = model.config.get_text_config().vocab_size

    def sample(path: Path, tokens: int) -> Rows:
        if not (rows := sample_rows(path, tokenizer, tokens, seq_len)):
            raise DataError(f"{path} has too little text: not even two tokens. Give a longer file.")
        if (largest := max(map(max, rows))) >= size:
            raise ModelError(
                f"The tokenizer gives id {largest}, but {request.model} has only {size} embeddings. Give the model's "
                "own with --tokenizer."
            )
        return rows

    if not request.calibrates:
        return [], sample(request.data or request.held_out or Path(), request.tokens or SCORED_TOKENS)
    rows = sample(request.data or Path(), request.tokens or TOKENS)
    return (rows, sample(request.held_out, SCORED_TOKENS)) if request.held_out else hold_out(rows)


def _batches(rows: Rows) -> list[dict[str, Tensor]]:
    return [{"input_ids": torch.tensor(list(alike))} for _, alike in groupby(rows, key=len)]


def _load(name: str, report: Report) -> Any:
    device = choose_device()
    model = build_model(name, activation_dtype(device))
    params = dict(model.named_parameters())
    with closing(open_weights(model, name)) as weights:
        materialize_buffers(model, weights, device)
        stage = Stage("Loading the model", len(params), report)
        for key, param in params.items():
            whole = Box.whole(param.shape)
            weights.fill(key, [Piece(whole, whole)], data := torch.empty(param.shape, dtype=param.dtype, device=device))
            replace_data(param.requires_grad_(False), data)
            stage.advance(1)
    return model
