"""The decoder follows the engine's active adapter, against PEFT."""

import warnings

import pytest

from tests.infer.cpu_decoder.support import assert_decodes_like, built, inject, make
from tests.infer.test_adapters import CASES, LINEAR, adapted
from tests.support.ranks import run_ranks

CHOSEN = ("patterns", "one layer", "Conv1D", "interleaved", "head and embedding", "tied and scaled", "saved modules")


def load_merge_and_drop(folder):
    for case in CHOSEN:
        name, options = CASES[case]
        engine, current = inject(make(name))
        base, reference = built(current), adapted(name, options)
        engine.load_adapter(folder / case)
        for step in (lambda: None, engine.merge_adapter):
            step()
            assert built(current) is not base
            assert_decodes_like(built(current), reference)
        engine.set_adapter(None)
        assert_decodes_like(built(current), make(name))


def brought_along():
    for case in ("patterns", "Conv1D", "tied and scaled"):
        engine, current = inject(adapted(*CASES[case]))
        assert_decodes_like(built(current), adapted(*CASES[case]))
        engine.set_adapter(None)
        assert_decodes_like(built(current), make(CASES[case][0]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for case in CHOSEN:
        with warnings.catch_warnings(action="ignore"):
            adapted(*CASES[case]).save_pretrained(folder / case)
    return folder


def test_on_one_rank(folder):
    load_merge_and_drop(folder)
    brought_along()


def test_on_three_ranks(folder):
    run_ranks(3, load_merge_and_drop, folder)
    run_ranks(3, brought_along)


def test_two_active_adapters_of_peft():
    def both():
        model = adapted()
        model.add_adapter("second", type(model.peft_config["default"])(r=2, init_lora_weights=False, **LINEAR))
        model.base_model.set_adapter(["default", "second"])
        return model.eval()

    reference, model = both(), both()
    model.load_state_dict(reference.state_dict())
    assert_decodes_like(built(inject(model)[1]), reference)


def test_other_kinds_of_adapter_are_declined():
    assert "is no plain LoRA" in inject(adapted(options={**LINEAR, "use_dora": True}))[1].get()
