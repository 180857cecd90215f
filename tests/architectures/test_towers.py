"""Text trains a multimodal model as a whole."""

import json

import peft
import pytest

from tests.architectures.journey import Journey
from tests.architectures.shrinking import tiny_model

PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


@pytest.fixture(params=["qwen3_5", "llama4"])
def journey(request, tmp_path):
    journey = Journey(tiny_model(request.param), tmp_path)
    for name in PROCESSOR_FILES:
        (journey.base / name).write_text(json.dumps({"file": name}))
    return journey


def test_the_trained_model_keeps_every_tensor_and_processor_file(journey):
    journey.train()
    for name in PROCESSOR_FILES:
        assert (journey.folder / "run/model" / name).read_text() == (journey.base / name).read_text()


def test_the_adapter_loads_on_its_own_base_and_leaves_towers_and_routers_alone(journey):
    journey.lora()
    adapted = peft.AutoPeftModel.from_pretrained(journey.folder / "lora/model")
    trained = {name: value for name, value in adapted.named_parameters() if "lora_B" in name}
    assert type(adapted.get_base_model()).__name__.endswith("ForConditionalGeneration")
    assert trained
    assert all("language_model" in name and "router" not in name and value.any() for name, value in trained.items())
