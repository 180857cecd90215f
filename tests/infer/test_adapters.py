"""LoRA adapters at inference, against PEFT."""

import json
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.comm import Group
from tests.infer.serving import (
    assert_same_logits,
    assert_unchanged,
    build,
    logits,
    matrix_products,
    prompts,
    recorded,
    serve,
    snapshot,
)
from tests.support.ranks import run_ranks

LINEAR = {"target_modules": "all-linear"}
CASES = {
    "fused and row": ("llama", LINEAR),
    "patterns": (
        "llama",
        {**LINEAR, "use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\..*": 3}},
    ),
    "one layer": ("llama", {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]}),
    "regex": ("llama", {"target_modules": r".*mlp\.\w+_proj", "exclude_modules": ["up_proj"]}),
    "Conv1D": ("gpt2", {**LINEAR, "fan_in_fan_out": True}),
    "interleaved": ("gpt_neox", LINEAR),
    "head and embedding": ("mistral", {"target_modules": ["lm_head", "embed_tokens"]}),
    "tied and scaled": ("gemma", {"target_modules": ["lm_head", "embed_tokens", "q_proj", "k_proj", "o_proj"]}),
    "kept tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": ("llama", {"target_modules": ["k_proj", "o_proj"], "bias": "all"}),
    "saved modules": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm", "v_proj"]}),
    "saved and tied": ("llama", {**LINEAR, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole layers": ("bert", {"target_modules": ["dense", "position_embeddings"]}),
}


def adapted(name="llama", options=LINEAR, seed=0, model=None):
    import peft

    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model or build(name), peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **options}))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param.copy_(torch.randn(param.shape, generator=generator) * 0.2)
    return model.eval()


def saved(folder, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        (model := adapted(*args, **kwargs)).save_pretrained(folder)
    return logits(model)


def assert_gives(engine, expected):
    torch.testing.assert_close(logits(engine), expected, rtol=1e-5, atol=2e-5)


def life_of_an_adapter(name, folder, expected):
    engine = serve(build(name))
    base, before = logits(engine), snapshot(engine)
    assert not torch.allclose(base, expected, atol=1e-2)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "peft", raising=False)
        engine.load_adapter(folder)
        assert "peft" not in sys.modules
    for step in (lambda: None, engine.merge_adapter, engine.merge_adapter, engine.unmerge_adapter):
        step()
        assert_gives(engine, expected)
    engine.merge_adapter()
    engine.set_adapter(None)
    assert_unchanged(engine, before)
    assert torch.equal(logits(engine), base)


@pytest.mark.parametrize(
    ("case", "ranks"), [*((case, 2) for case in CASES), ("Conv1D", 1), ("tied and scaled", 1), ("tied and scaled", 3)]
)
def test_an_adapter_matches_peft_merged_or_not_and_leaves_no_trace(case, ranks, tmp_path):
    run_ranks(ranks, life_of_an_adapter, CASES[case][0], tmp_path, saved(tmp_path, *CASES[case]))


def costs(engine):
    """The all-reduces and the matrix products of a pass."""
    with recorded((Group, "all_reduce")) as reduced, matrix_products() as products:
        logits(engine)
    return len(reduced), len(products)


def swaps(folder, expected):
    engine = serve(build())
    base, plain = logits(engine), costs(engine)
    for name in expected:
        engine.load_adapter(folder / name, name=name)
    assert costs(engine)[0] == plain[0] > 0
    for name in (*expected, *expected):
        engine.set_adapter(name)
        engine.merge_adapter()
        assert_gives(engine, expected[name])
    assert costs(engine) == plain
    engine.delete_adapter("first")
    assert_gives(engine, expected["second"])
    with pytest.raises(sw.RankError, match="different calls"):
        engine.set_adapter([None, "second"][dist.get_rank()])
    with pytest.raises(sw.ConfigError, match="different adapters"):
        engine.load_adapter(folder / list(expected)[dist.get_rank()])
    with pytest.raises([sw.RankError, sw.ModelError][dist.get_rank()], match="absent"):
        engine.load_adapter(folder / ["first", "absent"][dist.get_rank()])
    assert_gives(engine, expected["second"])
    engine.delete_adapter("second")
    assert engine.active_adapter is None
    assert torch.equal(logits(engine), base)


def test_adapters_swap_and_cost_no_all_reduce(tmp_path):
    expected = {name: saved(tmp_path / name, seed=seed) for seed, name in enumerate(("first", "second"))}
    run_ranks(2, swaps, tmp_path, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_merging_never_lets_16_bit_weights_drift(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.nn.low_rank._BLOCK", 100)
    saved(tmp_path)
    engine = sw.init_inference(build(), dtype=dtype)
    before = snapshot(engine)
    engine.load_adapter(tmp_path)
    for _ in range(3):
        engine.merge_adapter()
        merged = snapshot(engine.module)
        engine.unmerge_adapter()
        assert_unchanged(engine, before)
    exact = adapted(model=build().to(dtype).double()).merge_and_unload().to(dtype)
    torch.testing.assert_close(merged, snapshot(exact))


def peft_model(folder, other):
    options = {**LINEAR, "modules_to_save": ["norm"], "task_type": "CAUSAL_LM"}
    reference, engine = adapted(options=options), serve(adapted(options=options))
    assert engine.active_adapter == "default"
    assert_same_logits(engine, reference)
    assert costs(engine)[0] == costs(serve(build()))[0]
    assert torch.equal(*(model.generate(**prompts(), max_new_tokens=4) for model in (engine, reference)))
    with engine.disable_adapter():
        assert_same_logits(engine, build())
    before = snapshot(engine)
    engine.merge_adapter()
    assert_same_logits(engine, reference)
    engine.load_adapter(folder, name="other")
    assert_unchanged(engine, before)
    assert_gives(engine, other)
    engine.set_adapter("default")
    assert_same_logits(engine, reference)
    assert not any(param.requires_grad for param in engine.parameters())
    engine.delete_adapter("default")
    assert_same_logits(engine, build())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_peft_model_keeps_its_adapters_beside_loaded_ones(ranks, tmp_path):
    run_ranks(ranks, peft_model, tmp_path, saved(tmp_path, seed=1))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    expected = saved(folder := tmp_path_factory.mktemp("adapter"))
    config = json.loads((folder / "adapter_config.json").read_text())
    return config, load_file(folder / "adapter_model.safetensors"), expected


FACTOR = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"trainable_token_indices": [0]}, {}, "trainable_token_indices"),
        ({"from_a_later_peft": {"a": 1}}, {}, "from_a_later_peft"),
        ({"init_lora_weights": "pissa"}, {}, "changed base weights"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"r": 0}, {}, "r is 0"),
        ({"r": 4}, {}, "another shape"),
        ({"alpha_pattern": {"(": 1}}, {}, "not a regular expression"),
        ({"modules_to_save": ["lm_head"]}, {}, "Missing from the adapter: lm_head.weight"),
        ({"target_modules": ["self_attn"]}, {}, "a LlamaAttention"),
        ({}, {FACTOR: None}, r"Missing from the adapter: model.layers.1.mlp.up_proj.lora_B"),
        ({}, {FACTOR: None, FACTOR.replace("_B", "_A"): None}, "Missing from the adapter: model.layers.1.mlp.up_proj"),
        ({}, {FACTOR.replace(".1.", ".2."): torch.ones(37, 3)}, "Not in the model.*layers.2"),
        ({}, {FACTOR: torch.ones(36, 3)}, r"up_proj.lora_B.weight \(\[36, 3\]"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, tensors, message, sound, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps(sound[0] | settings))
    save_file({k: v for k, v in (sound[1] | tensors).items() if v is not None}, tmp_path / "adapter_model.safetensors")
    engine = sw.init_inference(build())
    with pytest.raises(sw.ModelError, match=message):
        engine.load_adapter(tmp_path)
    assert_same_logits(engine, build())


def test_an_old_adapter_that_was_edited_on_windows_loads_and_wrong_calls_are_explained(sound, tmp_path):
    engine = sw.init_inference(build())
    with pytest.raises(sw.UsageError, match="No adapter is active"):
        engine.merge_adapter()
    with pytest.raises(sw.ModelError, match=r"no adapter_config\.json"):
        engine.load_adapter(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps(sound[0], indent=1), "utf-8-sig", newline="\r\n")
    with pytest.raises(sw.ModelError, match=r"no adapter_model\.safetensors"):
        engine.load_adapter(tmp_path)
    torch.save(sound[1], tmp_path / "adapter_model.bin")
    engine.load_adapter(tmp_path, name="french")
    assert_gives(engine, sound[2])
    with pytest.raises(sw.UsageError, match="already"):
        engine.load_adapter(tmp_path, name="french")
    with pytest.raises(sw.ConfigError, match="Did you mean 'french'"):
        engine.set_adapter("frensh")
