import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import transformers
from torch import nn

from shardwise.errors import ConfigError
from shardwise.policy import Policy, find_blocks, policy_for, register_policy, registry
from tests.support.tiny.architectures import ARCHITECTURES


class Net(nn.Module):
    def __init__(self, **children: nn.Module) -> None:
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self) -> None:
        """Marks this module as one that is called."""


class Wrapper(Net):
    """Shows the wrapped model's config as its own, as PEFT's wrappers do."""

    @property
    def config(self) -> Any:
        return self.base_model.config


def layer(width: int = 4) -> nn.Module:
    return nn.Linear(width, width)


def stack(count: int, width: int = 4) -> nn.ModuleList:
    return nn.ModuleList(Net(mlp=nn.Sequential(layer(width), nn.ReLU(), layer(width))) for _ in range(count))


def pretrained(model_type: str, auto: str = "AutoModel") -> nn.Module:
    if model_type in ("clip", "gpt_neo"):  # their depth is more than one number
        return ARCHITECTURES[model_type].make()
    depth = {"num_layers": 2, "num_decoder_layers": 2} if model_type.endswith("t5") else {"num_hidden_layers": 2}
    depth |= {"num_kv_shared_layers": 0} if model_type == "gemma3n_text" else {}
    with torch.device("meta"):
        return getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(model_type, **depth))


def names(*lists: str) -> list[str]:
    return [f"{name}.{index}" for name in lists for index in range(2)]


@pytest.mark.parametrize("model_type", sorted(registry._POLICIES.keys() - {"megatron-gpt"}))
def test_each_policy_names_the_layers_of_its_architecture(model_type: str) -> None:
    model = pretrained(model_type)
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, transformers.GradientCheckpointingLayer)
    }
    assert len(layers) >= 2
    assert find_blocks(model, policy_for(model)) == find_blocks(model) == layers


@pytest.mark.parametrize(
    ("model_type", "auto", "lists"),
    [
        ("llama", "AutoModelForCausalLM", ["model.layers"]),
        ("gpt2", "AutoModelForSequenceClassification", ["transformer.h"]),
        ("gpt_neox", "AutoModelForCausalLM", ["gpt_neox.layers"]),
        ("bert", "AutoModelForMaskedLM", ["bert.encoder.layer"]),
        ("t5", "AutoModelForSeq2SeqLM", ["encoder.block", "decoder.block"]),
        ("t5", "AutoModelForTextEncoding", ["encoder.block"]),
        ("opt", "AutoModelForCausalLM", ["model.decoder.layers"]),
        ("olmo", "AutoModelForCausalLM", ["model.layers"]),  # has no policy
    ],
)
def test_task_heads_and_wrappers(model_type: str, auto: str, lists: list[str]) -> None:
    model = pretrained(model_type, auto)
    assert list(find_blocks(model)) == names(*lists)
    assert list(find_blocks(Wrapper(base_model=model))) == [f"base_model.{name}" for name in names(*lists)]


def test_a_registered_policy_outranks_the_structure_inside_its_model_only(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(registry, "_POLICIES", {})
    register_policy("mine", Policy(blocks="layers.*.mlp"))
    backbone = Net(layers=stack(2))
    backbone.config = SimpleNamespace(model_type="mine")
    model = nn.Sequential(backbone, *stack(3))
    assert list(find_blocks(model)) == ["0.layers.0.mlp", "0.layers.1.mlp", "1", "2", "3"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (layer(), []),
        (Net(a=layer(), b=layer()), []),
        (nn.Sequential(layer(8), nn.ReLU(), layer()), ["0", "2"]),
        (Net(stem=layer(), body=Net(layers=stack(2)), head=nn.Sequential(layer())), [*names("body.layers"), "head.0"]),
        (Net(stages=nn.ModuleList([stack(2), stack(2)])), names("stages.0", "stages.1")),
        (Net(pairs=nn.ModuleList([nn.ModuleDict({"a": layer(), "b": layer()})])), ["pairs.0.a", "pairs.0.b"]),
        (Net(lists=nn.ModuleList([nn.ParameterList([torch.ones(2)]), layer()])), ["lists.1"]),
        (nn.Sequential(Net(layers=stack(2)), layer()), [*names("0.layers"), "1"]),
        (nn.Sequential(*(nn.Sequential(layer(), layer()) for _ in range(2))), ["0", "1"]),
    ],
)
def test_blocks_by_structure(model: nn.Module, expected: list[str]) -> None:
    assert list(find_blocks(model, None).items()) == [(name, model.get_submodule(name)) for name in expected]


def test_a_shared_module_is_one_block_and_in_no_other() -> None:
    shared = layer()
    assert list(find_blocks(nn.Sequential(shared, layer(), shared))) == ["0", "1"]
    assert list(find_blocks(nn.Sequential(shared, Net(inner=shared), layer()))) == ["1", "2"]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ("model.layers.*", names("model.layers")),
        ("layers.*", names("model.layers")),
        (["head", "model.layers.[1]"], ["model.layers.1", "head"]),
        (("model.layers.*", "model.layers.0"), names("model.layers")),
        ("model.layers.0.mlp.*", ["model.layers.0.mlp.0", "model.layers.0.mlp.2"]),
    ],
)
def test_blocks_by_pattern(blocks: Any, expected: list[str]) -> None:
    model = Net(model=Net(layers=stack(2)), head=layer())
    assert list(find_blocks(model, Policy(blocks=blocks))) == expected


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (["layers.*", "blocks.*"], r"'blocks\.\*' matches no module .* Try 'layers\.\*'"),
        ("layers", r"ModuleList, which is never called.*'layers\.\*'"),
        (["layers.*", "layers.1.mlp"], r"'layers\.1\.mlp' lies inside another"),
        ([], "patterns of module names"),
        ("layers..0", "patterns of module names"),
        (nn.Linear, "patterns of module names"),
    ],
)
def test_wrong_policies(blocks: Any, message: str) -> None:
    with pytest.raises(ConfigError, match=message):
        find_blocks(Net(layers=stack(2)), Policy(blocks=blocks))


def test_a_policy_is_a_value() -> None:
    assert {Policy(blocks=["a", "b"])} == {Policy(blocks=("a", "b"))}


def test_policies_do_not_import_transformers() -> None:
    code = "import sys, shardwise.policy; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
