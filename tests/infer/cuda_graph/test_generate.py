"""`generate` with `enable_cuda_graph`."""

import pytest
import torch

import shardwise as sw
from shardwise.infer.cuda_graph import capture
from shardwise.infer.generate import Generation, PrefixCache
from tests.infer.serving import build, prompts
from tests.infer.test_adapters import adapted

OPTIONS = {"max_new_tokens": 5, "eos_token_id": list(range(5, 67, 9))}


def as_on_a_gpu(model, **settings):
    engine = sw.init_inference(model, **settings)
    engine._generation = Generation(engine.module, None, engine._group, graphs=True)
    return engine


def assert_generates_like(engine, reference, path="graph", rows=3, **options):
    inputs = {name: tensor.to(engine.device) for name, tensor in prompts(rows=rows).items()}
    assert torch.equal(engine.generate(**inputs, **OPTIONS, **options), reference.generate(**inputs, **OPTIONS))
    assert engine.last_path.name == path, engine.last_path


@pytest.mark.parametrize("dtype", [None, "bfloat16", "int4"])
def test_tokens_are_those_of_the_models_path(dtype, tapes):
    engine = as_on_a_gpu(build(), dtype=dtype)
    assert_generates_like(engine, engine.module)


def test_a_conversation_keeps_its_cache(tapes):
    engine, kept = as_on_a_gpu(build("gpt2")), PrefixCache()
    for _ in range(2):
        assert_generates_like(engine, build("gpt2"), rows=1, cache=kept)
    assert kept.reused == 6


def test_a_change_of_adapter_is_followed(tapes, tmp_path):
    engine, reference = as_on_a_gpu(build()), adapted()
    reference.save_pretrained(tmp_path)
    engine.load_adapter(tmp_path)
    assert_generates_like(engine, reference)
    engine.set_adapter(None)
    assert_generates_like(engine, build())


def test_a_failed_capture_is_reported(tapes, monkeypatch):
    engine = as_on_a_gpu(build())
    assert_generates_like(engine, build(), rows=1)
    monkeypatch.setattr(capture, "record", lambda *_: 1 / 0)
    for _ in range(2):
        assert_generates_like(engine, build(), "model")
        assert "ZeroDivisionError" in engine.last_path.reason


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_setting_is_not_needed_on_a_cpu(caplog):
    sw.init_inference(build(), enable_cuda_graph=True)
    assert "change nothing: enable_cuda_graph" in caplog.text
    with pytest.raises(sw.ConfigError, match="true or false"):
        sw.init_inference(build(), enable_cuda_graph="no")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "int8", "int4"])
def test_real_graphs_give_the_tokens_of_the_models_path(dtype):
    engine = sw.init_inference(build(), dtype=dtype, enable_cuda_graph=True)
    for _ in range(2):
        assert_generates_like(engine, engine.module)
