"""What each command makes of a name, and what transformers and PEFT do."""

import json
from functools import partial
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.launch.events import ignore
from shardwise.quant.report import QuantizationReport
from shardwise.recipes.evaluate.request import EvalRequest
from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.settings import Flags
from shardwise.recipes.generate.request import GenerateRequest
from shardwise.recipes.quantize.request import QuantizeRequest
from tests.recipes.tiny import documents, plain_loss, tiny_tokenizer, write_records
from tests.support.adapters import adapted

TEXTS, PROMPT = documents(5), "the shard holds"
IDS = torch.arange(3, 14).view(1, -1)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_adapter(folder, base, **options):
    """Returns the PEFT model."""
    model = adapted(partial(AutoModelForCausalLM.from_pretrained, base), **options)
    model.save_pretrained(folder)
    return model.eval()


def evaluated(name, scratch):
    request = EvalRequest(str(name), write_records(scratch / "texts.jsonl", TEXTS))
    return request.prepare(1, scratch, ignore)(ignore)["loss"]


@torch.no_grad()
def loss_of(model, tokenizer=None):
    tokenizer = tokenizer or tiny_tokenizer()
    return plain_loss(model.eval(), [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in TEXTS]).item()


def generated(name, scratch, **options):
    request = GenerateRequest(str(name), (PROMPT,), raw=True, max_new_tokens=12, **options)
    return request.prepare(1, scratch, ignore)(ignore)["text"]


def text_of(model):
    tokenizer = tiny_tokenizer()
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    new = model.eval().generate(input_ids=ids, max_new_tokens=12)[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def quantized(name, out):
    with mock.patch.object(QuantizationReport, "save_picture", lambda _, path: path.touch()):  # most of the time
        QuantizeRequest(str(name), 8.5, out, method="rtn").prepare(1, out.parent, ignore)(ignore)
    return out


def trained(name, out, **flags):
    """One step on all of TEXTS, so its loss is that of the model as it was given."""
    data = write_records(out.with_name("texts.jsonl"), TEXTS)
    request = TrainRequest(str(name), data, out, Flags(batch_size=1, lr=0.01, **flags), 1, seq_len=64)
    return request.prepare(1, out.parent, ignore)(ignore)["losses"][0]


@torch.no_grad()
def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours(IDS).logits, theirs.eval()(IDS).logits, rtol=1e-4, atol=1e-5)


def assert_serves(name, reference):
    assert_same_logits(sw.init_inference(name), reference)
