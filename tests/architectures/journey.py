"""Takes a tiny model through every command, and holds each result against plain transformers and PEFT."""

import json
from functools import cached_property
from unittest.mock import patch

import peft
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import shardwise as sw
from shardwise.checkpoint import offline
from shardwise.quant.report import QuantizationReport
from shardwise.recipes.batches import batch_rows
from shardwise.recipes.events import Note, ignore
from shardwise.recipes.lora import LoraFlags
from shardwise.recipes.quantize_request import QuantizeRequest
from shardwise.recipes.requests import EvalRequest, TrainRequest
from shardwise.recipes.settings import Flags
from tests.recipes.tiny import documents, row_documents, tiny_tokenizer, write_records
from tests.support.ranks import run_ranks

STAGES = ("train", "resume", "export", "lora", "eval", "inference", "tp", "quantize")
SEQ_LEN, BATCH_SIZE = 24, 3
# Adam would hide a gradient of the wrong scale, and so would clipping.
SGD = {"lr": 0.02, "momentum": 0.5}
PROMPT = torch.tensor([[5, 17, 9, 33, 21, 8, 40, 12, 27, 6, 50]])
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}


class Refused(Exception):
    pass


class Journey:
    """Each stage is a method. It returns if the result is right, and raises `Refused` for a clear error."""

    def __init__(self, model, folder):
        self.folder, self.base, self.refusals, self.packs = folder, folder / "base", {}, None
        model.save_pretrained(self.base)
        tiny_tokenizer().save_pretrained(self.base)
        self._kind = type(model)
        self.data = write_records(folder / "data.jsonl", documents(20, longest=13))
        config = {"optimizer": {"type": "SGD", "params": SGD}, "gradient_clipping": 0}
        (folder / "ds.json").write_text(json.dumps(config))

    def take(self, stage):
        refusals = self.refusals
        try:
            if stage in ("resume", "export") and "train" in refusals:
                raise Refused(refusals["train"])
            getattr(self, stage)()
        except Refused as refusal:
            refusals[stage] = str(refusal).replace(str(self.base), "MODEL")

    def train(self):
        self._job, result, notes = self._train("run", 2, 1, micro_batch_size=1)
        self.packs = not any("a row of its own" in note for note in notes)
        self._plain = PlainRun(self._load(), self._job)
        self._check_step(self._plain, result)
        self._check_files(self.folder / "run/model")

    def resume(self):
        _, result, _ = self._train("run", 1, 2, stage=2)
        assert result["resumed_from"] == 1
        self._check_step(self._plain, result)
        self._check_files(self.folder / "run/model")

    def export(self):
        _clearly(offline.export, self.folder / "run/checkpoints", self.folder / "export")
        self._check_files(self.folder / "export")

    def lora(self):
        job, first, _ = self._train("lora", 2, 1, lora=LoraFlags(2))
        plain = PlainRun(self._adapted(), job)
        with torch.no_grad():  # B starts at zero, so the first step leaves A as it was drawn
            for name, parameter in plain.model.named_parameters():
                parameter.zero_() if "lora_B" in name else None
        self._check_step(plain, first)
        self._check_step(plain, self._train("lora", 1, 2, lora=LoraFlags(2))[1])
        ours = self._adapted().state_dict()
        assert any(value.any() for name, value in ours.items() if "lora_B" in name)
        _assert_close(ours, plain.model.state_dict())

    def eval(self):
        job, result, _ = self._run(EvalRequest(str(self.base), self.data, seq_len=SEQ_LEN), 2)
        with torch.no_grad():
            inputs, labels = _padded(row_documents(job.tokens.open()))
            _assert_close(result["loss"], _next_token_loss(self._reference(**inputs).logits, labels).item())

    def inference(self, ranks=1):
        logits, tokens = self._plain_answers
        for ours in _on_ranks(ranks, _answers, self.base, ranks, tokens is not None):
            _assert_close(ours[0], logits)
            assert ours[1] == tokens

    def tp(self):
        self.inference(2)

    def quantize(self):
        logits, _ = self._plain_answers
        out = self.folder / "quantized"
        self._run(QuantizeRequest(str(self.base), 8.5, out, self.data, tokens=96, seq_len=SEQ_LEN), 1)
        ((ours, _),) = _on_ranks(1, _answers, out, 1, False)
        # The median, since rounding may send a token to another expert.
        error = ((ours - logits).norm(dim=-1) / logits.norm(dim=-1)).median()
        assert 0 < error < 0.1, error

    @cached_property
    def _reference(self):
        return self._load().eval()

    @cached_property
    def _plain_answers(self):
        """The logits and the greedy tokens, as far as transformers gives them for text alone."""
        answers = []
        for answer in (_logits, _greedy):
            try:
                answers.append(answer(self._reference))
            except Exception as error:
                if not answers:
                    raise Refused("transformers does not run it on text alone") from error
                answers.append(None)
        return answers

    def _load(self):
        return self._kind.from_pretrained(self.base, dtype=torch.float32)

    def _adapted(self):
        return peft.PeftModel.from_pretrained(self._load(), self.folder / "lora/model", is_trainable=True)

    def _train(self, out, ranks, steps, **flags):
        flags = Flags(self.folder / "ds.json", batch_size=BATCH_SIZE, **flags)
        return self._run(TrainRequest(str(self.base), self.data, self.folder / out, flags, steps, SEQ_LEN), ranks)

    def _run(self, request, ranks):
        job = _clearly(request.prepare, ranks, self.folder, ignore)
        return job, *_on_ranks(ranks, _with_notes, job)[0]

    def _check_step(self, plain, result):
        plain.step()
        _assert_close(result["losses"], plain.losses)

    def _check_files(self, folder):
        """Every tensor of the source, under its name there, with the value that plain training gives."""
        expected = self.folder / f"plain-{len(self._plain.losses)}"
        if not expected.exists():
            self._plain.model.save_pretrained(expected)
        source, ours, theirs = (load_file(each / "model.safetensors") for each in (self.base, folder, expected))
        assert ours.keys() == source.keys(), ours.keys() ^ source.keys()
        _assert_close(ours, theirs)


class PlainRun:
    """The same steps in one process, each on its documents as one padded batch."""

    def __init__(self, model, job):
        self.model, self.losses, self._rows = model.train(), [], job.tokens.open()[:].copy()
        self._optimizer = torch.optim.SGD(model.parameters(), **SGD)

    def step(self):
        rows = self._rows[batch_rows(len(self.losses), BATCH_SIZE, len(self._rows), 0)]
        loss = own_loss(self.model, row_documents(rows))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(loss.item())


def own_loss(model, documents):
    inputs, labels = _padded(documents)
    try:
        output = model(**inputs, labels=labels)
    except (ValueError, TypeError):  # it has no loss of its own for text alone
        return _next_token_loss(model(**inputs).logits, labels)
    if weight := getattr(model.config, "z_loss_coefficient", 0):  # its own would count the padding
        return (
            _next_token_loss(output.logits, labels) + weight * output.logits[labels >= 0].logsumexp(-1).square().mean()
        )
    if output.loss is None or output.loss.isclose(cross_entropy(output.logits.flatten(0, 1), labels.flatten())):
        return _next_token_loss(output.logits, labels)  # it leaves the shifting to its caller
    return output.loss


def _padded(documents):
    labels = pad_sequence([torch.tensor(ids) for ids in documents], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "use_cache": False}, labels


def _next_token_loss(logits, labels):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def _assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)


@torch.no_grad()
def _logits(model):
    return model(input_ids=PROMPT, use_cache=False).logits.float().clone()


def _greedy(model):
    return model.generate(input_ids=PROMPT, attention_mask=torch.ones_like(PROMPT), **GREEDY).tolist()


def _answers(folder, ranks, generates):
    engine = sw.init_inference(folder, tensor_parallel={"tp_size": ranks})
    return _logits(engine), _greedy(engine) if generates else None


def _with_notes(job):
    events = []
    with patch.object(QuantizationReport, "save_picture"):  # the same for any model, and half of the time
        result = job(events.append)
    return result, [event.text for event in events if isinstance(event, Note)]


def _on_ranks(ranks, function, *args):
    results = run_ranks(ranks, _refusal_or_result, function, *args)
    refusals = [result for result in results if isinstance(result, Refused)]
    if refusals:
        assert len(refusals) == ranks
        raise refusals[0]
    return results


def _refusal_or_result(function, *args):
    try:
        return _clearly(function, *args)
    except Refused as refusal:
        return refusal


def _clearly(function, *args):
    """A refusal is one that we raise on purpose, and not some other exception that was passed on to all ranks."""
    try:
        return function(*args)
    except (sw.ConfigError, sw.ModelError) as error:
        raise Refused(str(error)) from None
