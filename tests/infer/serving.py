"""What the inference tests share. Most of it runs on the ranks."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.kernels import Product
from tests.support.tiny.architectures import ARCHITECTURES, text_inputs


def build(name="llama", **changes):
    return ARCHITECTURES[name].make(**changes)


def serve(model, **settings):
    """Split over all ranks."""
    return sw.init_inference(model, tensor_parallel={"tp_size": dist.get_world_size()}, **settings)


def prompts(**options):
    inputs = text_inputs(**options)
    return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"]}


def logits(model, inputs=None):
    """At the real tokens."""
    inputs = inputs or prompts()
    with torch.no_grad():
        return model(**inputs).logits[inputs["attention_mask"].bool()]


def assert_same_logits(engine, reference, inputs=None):
    torch.testing.assert_close(logits(engine, inputs), logits(reference, inputs), rtol=1e-5, atol=1e-5)


def snapshot(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def assert_unchanged(model, before):
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)


@contextmanager
def recorded(*methods):
    """The calls of some functions, each given as (owner, name)."""
    calls = []

    def recording(function):
        return lambda *args: calls.append(args) or function(*args)

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in methods:
            patch.setattr(owner, name, recording(getattr(owner, name)))
        yield calls


def matrix_products():
    return recorded((torch.nn.functional, "linear"), (Product, "__call__"))
