import json
import re
from pathlib import Path

import pytest
from torch import nn

import shardwise as sw
from shardwise.config import load_config, moq_schema
from shardwise.config.moq import Rule
from shardwise.config.moq_schema import Keys
from tests.support.adapters import adapted
from tests.support.models import llama
from tests.train.moq.support import first, group, run_of, second


def load(config):
    return load_config({"train_batch_size": 1, **config}, 1)


def test_both_spellings_give_the_same_settings():
    shared = {"quantize_groups": 4, "fp16_mixed_quantize": {"enabled": True, "quantize_change_ratio": 0.1}}
    one = first(12, 5, 7, 3, **shared, **{"quantize-algo": {"q_type": "asymmetric", "rounding": "stochastic"}})
    two = second(
        group("*", 12, 5, 7), schedule_offset=3, quantization_type="asymmetric", rounding="stochastic", **shared
    )
    for settings in (load(one).moq, load(two).moq):
        assert [selection.rule for selection in settings.selections] == [Rule(12, 5, 7, False, 4, None)]
        assert (settings.offset, settings.stochastic, settings.blending) == (3, True, 0.1)


def test_the_defaults_of_each_spelling():
    one = load({"quantize_training": {"enabled": True}}).moq
    two = load(second({"params": {"start_bits": 8, "target_bits": 4}})).moq
    assert (one.selections[0].rule, one.offset) == (Rule(16, 16, 100, True, 1, None), 100)
    assert (two.selections[0].rule, two.offset, two.selections[0].patterns) == (Rule(8, 4, 1, True, 1, None), 0, ("*",))


def test_eigenvalues_go_with_either_spelling():
    block = {"eigenvalue": {"enabled": True, "tol": 0.5}}
    for config in (first(**block), first() | block, second() | block, second() | {"quantize_training": block}):
        assert (load(config).moq.eigenvalue.tol, load(config).hints) == (0.5, ())


def test_what_has_no_effect_is_reported():
    off = load(first(enabled=False, eigenvalue={"enabled": True}) | second(enabled=False))
    assert (off.moq, off.hints) == (None, ("quantize_training", "compression_training"))
    config = second(quantizer_kernel=True, quantize_weight_in_forward=True, _why="a note")
    config["compression_training"]["row_pruning"] = {"shared_parameters": {"enabled": False, "method": "l1"}}
    names = {hint.rpartition(".")[2] for hint in load(config).hints}
    assert names == {"quantizer_kernel", "_why", "row_pruning", "start_bits", "quantization_period"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (first(quantize_group=2), "unknown key 'quantize_training.quantize_group'. Did you mean 'quantize_groups'"),
        ({"quantize_training": {"enable": True}}, "Did you mean 'enabled'"),
        ({"quantise_training": {}}, "Did you mean 'quantize_training'"),
        (second(group(target_bit=3)), r"group0.params.target_bit'. Did you mean 'target_bits'"),
        ({"compression_training": {"weight_quantisation": {}}}, "Did you mean 'weight_quantization'"),
        (first(target=0), "target_bits' is 0. It should be greater than or equal to 1"),
        (second(group(target=0)), "group0.params.target_bits' is 0"),
        (first(start=17), "start_bits' is 17"),
        (first(start=True), "start_bits' is True"),
        (first(4, 8), "would rise from 4 to 8 bits"),
        (first(2, 1, quantize_type="asymmetric"), "ternary and binary"),
        (first(quantize_type="symmetric", quantize_algo={"q_type": "asymmetric"}), "contradicts"),
        (first(quantize_groups=2, group_size=32), "two ways"),
        (first(quantize_bits=8), "must be a block"),
        (first() | second(), "both enabled"),
        ({"quantize_training": {"quantize_groups": 2}}, "'quantize_training.enabled' is missing"),
        ({"eigenvalue": {"enabled": True}}, "only slows a MoQ schedule"),
        (second({"params": {"target_bits": 4}}), "start_bits' is missing"),
        (second(group("(")), "no regex"),
        (second(group([])), "is empty"),
        (second(quantize_weight_in_forward=True, fp16_mixed_quantize={"enabled": True}), "has none"),
        (first(quantize_weight_in_forward=True, eigenvalue={"enabled": True}), "has none"),
        ({"compression_training": {"weight_quantization": {"shared_parameters": {"enabled": True}}}}, "no different_g"),
        ({"compression_training": {"head_pruning": {"shared_parameters": {"enabled": True}}}}, "asks for head pruning"),
        ({"compression_training": {"layer_reduction": {"enabled": True}}}, "asks for layer reduction"),
    ],
)
def test_a_bad_block_is_refused(config, message):
    with pytest.raises(sw.ConfigError, match=message):
        load(config)


def test_an_error_names_its_line(tmp_path):
    text = '{"train_batch_size": 1,\r\n"quantize_training": {"enabled": true,\r\n"quantize_groups": 0}}'
    (tmp_path / "ds.json").write_bytes(text.encode("utf-8-sig"))
    with pytest.raises(sw.ConfigError, match=r"line 3: 'quantize_training\.quantize_groups' is 0"):
        load_config(tmp_path / "ds.json", 1)


@pytest.mark.parametrize(
    ("config", "make_model", "message"),
    [
        (second(group("qproj")), llama, "'qproj' in .* matches no linear.* q_proj"),
        (second(group("norm")), llama, "matches no linear"),
        (second(group("mlp"), group("up_proj")), llama, r"layers\.0\.mlp\.up_proj is matched twice"),
        (second(group("embed"), group("lm_head", target=6)), llama, "share one weight"),
        (first(eigenvalue={"enabled": True, "layer_name": "bert.encoder.layer"}), llama, "Try 'model.layers'"),
        (first(eigenvalue={"enabled": True, "layer_num": 3}), llama, "there are 2 blocks"),
        (second(group("embed")) | {"eigenvalue": {"enabled": True}}, llama, "would change nothing"),
        (first(), lambda: nn.LayerNorm(3), "no weight of two or more dimensions"),
        (first(), lambda: adapted(use_dora=True), "one plain, unmerged LoRA"),
        (first(), lambda: adapted(target_modules=["lm_head"]), "tied to no other"),
    ],
)
def test_a_block_that_does_not_fit_the_model_is_refused(config, make_model, message):
    with pytest.raises(sw.ConfigError, match=message):
        run_of(config, make_model).engine(3)


def test_the_manual_has_every_key_and_an_example_that_fits_a_llama():
    manual = (Path(__file__).parents[3] / "docs" / "moq.md").read_text()
    kinds = [each for each in vars(moq_schema).values() if isinstance(each, type) and issubclass(each, Keys)]
    assert {key for kind in kinds for key in (*kind.model_fields, *kind.hints)} <= set(re.findall(r"\w+", manual))
    engine = sw.initialize(model=llama(), config=json.loads(manual.split("```json")[1].split("```")[0]))[0]
    assert list(engine.quantization_bits().values()) == [6] * 14
