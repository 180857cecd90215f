import json
import math
from functools import partial

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.data.batches import batch_rows
from shardwise.launch.events import ignore
from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.schedule import RateCurve
from shardwise.recipes.finetune.settings import Flags
from tests.recipes.tiny import documents, plain_loss, row_documents, save_tiny_model, write_records
from tests.support.ranks import run_ranks
from tests.support.turns import extra

STEPS = 3
# Adam would hide a gradient of the wrong scale, and so would clipping.
SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.5}}, "gradient_clipping": 0}


def prepare(folder, ranks, architecture="llama", config=None, steps=STEPS, recompute=False, **flags):
    if config:
        (folder / "ds.json").write_text(json.dumps(config))
    request = TrainRequest(
        str(save_tiny_model(folder / "base", architecture)),
        write_records(folder / "a.jsonl", documents(40)),
        folder / "run",
        Flags(folder / "ds.json" if config else None, recompute="full" if recompute else None, **flags),
        steps,
        seq_len=24,
    )
    return request.prepare(ranks, folder, ignore)


def train_plainly(job, make_optimizer, clip=math.inf, schedule=lambda step: 1, model=None):
    model, rows = model or AutoModelForCausalLM.from_pretrained(job.model.source.origin), job.tokens.open()
    optimizer, losses, norms = make_optimizer(model.parameters()), [], []
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    for step in range(job.terms.steps):
        loss = plain_loss(model, row_documents(rows[batch_rows(step, job.settings.batch_size, len(rows), 0)]))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model, losses, norms


def metrics(job, name):
    return [json.loads(line)[name] for line in (job.out / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("architecture", "ranks", "options"),
    [
        ("llama", 1, {"stage": 0, "batch_size": 5, "micro_batch_size": 2}),
        ("llama", 2, {"stage": 3, "batch_size": 5, "micro_batch_size": 1, "recompute": True}),
        ("llama", 3, {"stage": 3, "batch_size": 2}),
        ("gpt2", 2, {"stage": 2, "batch_size": 3}),
        ("gpt_neox", 3, {"stage": 1, "batch_size": 7, "micro_batch_size": 2}),
        extra("phi", 2, {"stage": 3, "batch_size": 4}),
        ("bloom", 2, {"stage": 3, "batch_size": 3}),
        ("llama", 4, {"tp": 2, "stage": 3, "batch_size": 5, "micro_batch_size": 2, "recompute": True}),
        extra("gpt2", 3, {"tp": 3, "stage": 1, "batch_size": 3}),
        extra("gemma2", 2, {"tp": 2, "stage": 0, "batch_size": 2}),
        ("phi", 2, {"tp": 2, "stage": 2, "batch_size": 2}),
        ("llama", 3, {"sp": 3, "stage": 3, "batch_size": 3, "micro_batch_size": 2, "recompute": True}),
        ("mixtral", 4, {"sp": 2, "ep": 2, "stage": 3, "batch_size": 3}),
        extra("gemma2", 4, {"sp": 2, "tp": 2, "stage": 1, "batch_size": 2}),
        ("mixtral", 3, {"ep": 3, "stage": 2, "batch_size": 2}),
    ],
    ids=str,
)
def test_any_ranks_and_accumulation_match_plain_training(tmp_path, architecture, ranks, options):
    job = prepare(tmp_path, ranks, architecture, SGD, **options)
    results = run_ranks(ranks, job, ignore)
    model, losses, norms = train_plainly(job, lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.5))
    assert [result["losses"] for result in results] == [pytest.approx(losses, rel=1e-5)] * ranks
    assert metrics(job, "grad_norm") == pytest.approx(norms, rel=1e-5)
    rows = [row for step in range(STEPS) for row in batch_rows(step, options["batch_size"], job.tokens.rows, 0)]
    assert results[0]["tokens"] == sum(len(ids) - 1 for ids in row_documents(job.tokens.open()[rows]))
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(tuned.state_dict(), model.state_dict())


def test_epochs_and_the_flags_for_the_update_take_effect(tmp_path):
    flags = Flags(
        batch_size=3, lr=0.05, optimizer="sgd", weight_decay=0.1, schedule=(schedule := RateCurve("linear", 2))
    )
    base, data = str(save_tiny_model(tmp_path / "base")), write_records(tmp_path / "a.jsonl", documents(20))
    job = TrainRequest(base, data, tmp_path / "run", flags, seq_len=24, epochs=1.5).prepare(2, tmp_path, ignore)
    steps = job.terms.steps
    assert steps == math.ceil(1.5 * job.tokens.rows / 3)
    optimizer = partial(torch.optim.SGD, lr=0.05, weight_decay=0.1)
    _, losses, _ = train_plainly(job, optimizer, 1.0, lambda step: schedule.share(step, steps))
    assert run_ranks(2, job, ignore)[0]["losses"] == pytest.approx(losses, rel=1e-5)


def test_the_defaults_are_clipped_adamw_on_a_cosine_and_the_run_is_recorded(tmp_path):
    job = prepare(tmp_path, 2, steps=10)
    result = run_ranks(2, job, ignore)[0]
    _, losses, _ = train_plainly(
        job,
        lambda parameters: torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0),
        clip=1.0,
        schedule=lambda step: RateCurve().share(step, 10),
    )
    assert result["losses"] == metrics(job, "loss") == pytest.approx(losses, rel=1e-5)
    assert metrics(job, "lr") == pytest.approx([1e-4 * RateCurve().share(step, 10) for step in range(10)])
    curve = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("train/loss")
    assert [point.step for point in curve] == metrics(job, "step") == list(range(1, 11))
    assert [point.value for point in curve] == pytest.approx(result["losses"])
    saved, base = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("run/model", "base"))
    assert (saved.get_vocab(), saved.chat_template) == (base.get_vocab(), base.chat_template)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_follows_plain_training(tmp_path, precision, dtype):
    job = prepare(tmp_path, 2, config={**SGD, "fp16": {"initial_scale_power": 12}}, precision=precision, batch_size=3)
    result = run_ranks(2, job, ignore)[0]
    _, losses, norms = train_plainly(job, lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.5))
    assert result["skipped_steps"] == 0
    assert result["losses"] == pytest.approx(losses, rel=torch.finfo(dtype).eps)
    assert metrics(job, "grad_norm") == pytest.approx(norms, rel=4 * torch.finfo(dtype).eps)
