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
from shardwise.data.batches import batch_rows
from shardwise.launch.events import Note, ignore
from shardwise.quant.report import QuantizationReport
from shardwise.recipes import checkpoint as offline
from shardwise.recipes.evaluate.request import EvalRequest
from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.settings import Flags, Saving
from shardwise.recipes.lora import LoraFlags
from shardwise.recipes.quantize.request import QuantizeRequest
from tests.recipes.tiny import documents, prose, row_documents, tiny_tokenizer, write_records
from tests.support.ranks import run_ranks

STAGES = ("train", "resume", "export", "lora", "eval", "inference", "tp", "quantize")
SEQ_LEN, BATCH_SIZE = 21, 3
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
        self._frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        self.data = write_records(folder / "data.jsonl", documents(14, longest=13))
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
        job, result, _ = self._train("lora", 1, 2, Saving(every=1), lora=LoraFlags(2))
        model = peft.PeftModel.from_pretrained(self._load(), job.out / "model", is_trainable=True)
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        ours = {name: parameter.detach().clone() for name, parameter in trained.items()}
        # B starts at zero, so the first step leaves A as it was drawn.
        first = load_file(next(job.out.glob("checkpoints/global_step1/rank-*")))
        for name, parameter in trained.items():
            parameter.data = first[f"weight/{name}@0,0"] * ("lora_A" in name)
        plain = PlainRun(model, job)
        plain.step()
        self._check_step(plain, result)
        assert any(value.any() for name, value in ours.items() if "lora_B" in name)
        _assert_close(ours, trained)

    def eval(self):
        job, result, _ = self._run(EvalRequest(str(self.base), self.data, max_tokens=60, seq_len=SEQ_LEN), 1)
        with torch.no_grad():
            texts = [torch.tensor(ids) for ids in row_documents(job.tokens.open())]
            logits = [self._reference(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in texts]
        _assert_close(result["loss"], cross_entropy(torch.cat(logits), torch.cat([ids[1:] for ids in texts])).item())

    def inference(self, ranks=1):
        logits, tokens = self._plain_answers
        for ours in _on_ranks(ranks, _answers, self.base, ranks, tokens is not None):
            _assert_close(ours[0], logits)
            assert ours[1] == tokens

    def tp(self):
        self.inference(2)

    def quantize(self):
        assert self._plain_answers
        out, errors = self.folder / "quantized", []
        data, tokens = self.data, 84
        if self._reference.config.model_type == "jais2":  # so little text leaves too many of its squared ReLUs unseen
            data, tokens = write_records(self.folder / "more.jsonl", documents(200, longest=13)), 840
        self._run(QuantizeRequest(str(self.base), 8.5, out, data, tokens=tokens, seq_len=SEQ_LEN), 1)
        engine = _clearly(sw.init_inference, out)
        for prompt in PROMPT, torch.tensor([tiny_tokenizer().encode(prose(20, seed=99))[:20]]):
            ours, theirs = _logits(engine, prompt), _logits(self._reference, prompt)
            allowed = theirs > -1e30  # some forbid their image tokens
            errors.append((((ours - theirs) * allowed).norm(dim=-1) / (theirs * allowed).norm(dim=-1)).median())
        # Rounding may send a token to another expert, and if it is an early one, that spoils its whole prompt.
        assert 0 < min(errors) < 0.1, errors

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
        model = self._kind.from_pretrained(self.base, dtype=torch.float32)
        for name in self._frozen:  # loading thaws what the architecture freezes, such as tables of sines
            model.get_parameter(name).requires_grad_(False)
        return model

    def _train(self, out, ranks, steps, saving=None, **flags):
        flags = Flags(self.folder / "ds.json", batch_size=BATCH_SIZE, **flags)
        arguments = str(self.base), self.data, self.folder / out, flags, steps, SEQ_LEN
        return self._run(TrainRequest(*arguments, saving=saving or Saving()), ranks)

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
    """The same steps in one process."""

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
    """Each document runs alone, unless a router's loss needs them in one batch."""
    documents, entropy, squares = [torch.tensor(ids) for ids in documents], 0, 0
    z_weight = getattr(model.config, "z_loss_coefficient", 0)
    for ids in documents:
        inputs = {"input_ids": ids[None], "use_cache": False}
        if model.config.model_type.startswith("molmo"):
            inputs["mm_token_type_ids"] = torch.zeros_like(ids[None])
        try:
            output = model(**inputs, labels=ids[None])
        except (ValueError, TypeError):  # it has no loss of its own for text alone
            output = model(**inputs)
        if getattr(output, "aux_loss", None) is not None:
            labels = pad_sequence(documents, batch_first=True, padding_value=-100)
            mask = (labels >= 0).long()
            return model(input_ids=labels * mask, attention_mask=mask, labels=labels, use_cache=False).loss
        logits, loss = output.logits[0], output.loss
        square = z_weight * logits.logsumexp(-1).square().mean()
        if loss is None or loss.isclose(cross_entropy(logits, ids)):  # some leave the shifting to their caller
            loss = cross_entropy(logits[:-1], ids[1:])
        entropy, squares = entropy + (loss - square) * (len(ids) - 1), squares + square * len(ids)
    tokens = sum(map(len, documents))
    return entropy / (tokens - len(documents)) + squares / tokens


def _assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)


@torch.no_grad()
def _logits(model, prompt=PROMPT):
    torch.manual_seed(0)  # a diffusion model draws its canvas
    return model(input_ids=prompt, use_cache=False).logits.float().clone()


def _greedy(model):
    torch.manual_seed(0)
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
    if ranks == 1:
        return [_clearly(function, *args)]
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
