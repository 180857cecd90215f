"""The options of a load, checkpoints of other models, and adapters."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import shardwise as sw
from tests.checkpoint.support import LLAMA, MLP, logged, state_of, trained
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import SGD, assert_equal, assert_identical

DECAY = partial(lr_scheduler.ExponentialLR, gamma=0.5)
BF16 = {"bf16": {"enabled": True}}


def save(folder, run=MLP, stage=3, **options):
    engine = trained(stage, run=run, **options)
    engine.save_checkpoint(folder, client_state={"epoch": 1})
    return state_of(engine)


@pytest.mark.parametrize(
    ("options", "moments", "counters", "next_rate"),
    [
        ({}, True, [2, 12, 0, 0.0025], 0.00125),
        ({"load_module_only": True}, False, [0, 0, 0, 0.01], 0.005),
        ({"load_optimizer_states": False}, False, [2, 12, 0, 0.0025], 0.00125),
        ({"load_lr_scheduler_states": False}, True, [2, 12, 0, 0.01], 0.005),
    ],
)
def test_a_load_takes_what_it_is_asked_for(options, moments, counters, next_rate, tmp_path):
    saved = save(tmp_path, lr_scheduler=DECAY)
    engine = MLP.engine(2, lr_scheduler=DECAY)
    assert engine.load_checkpoint(tmp_path, **options) == (str(tmp_path / "global_step2"), {"epoch": 1})
    loaded = state_of(engine)
    assert_identical([loaded["weights"], loaded["state"]], [saved["weights"], saved["state"] if moments else {}])
    assert loaded["counters"].tolist() == counters
    MLP.step(engine, 2)
    assert engine.get_lr() == [next_rate]


def test_an_engine_with_no_optimizer_loads_a_tags_own_folder_and_saves(tmp_path):
    saved = save(tmp_path / "a")
    engine = sw.initialize(model=models.MLP(), config={"train_batch_size": 1, "zero_optimization": {"stage": 3}})[0]
    engine.load_checkpoint(tmp_path / "a" / "global_step2")
    engine.save_checkpoint(tmp_path / "b")
    again = MLP.engine(0)
    with logged() as warnings:
        again.load_checkpoint(tmp_path / "b")
    assert_identical(state_of(again)["weights"], saved["weights"])
    assert "holds no optimizer state" in warnings[0]


def changed_mlp(head=3, rename=False):
    model = models.MLP()
    model.layers[2] = nn.Sequential(nn.Linear(13, head)) if rename else nn.Linear(13, head)
    return model


class Fussy(lr_scheduler.ExponentialLR):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        if self.last_epoch and torch.distributed.get_rank() == 1:
            raise ValueError("no")


REFUSALS = {
    "shape": (
        replace(MLP, make_model=partial(changed_mlp, 4)),
        {},
        r"another model\. Other shapes: layers\.2\.weight is \[3, 13\] there and \[4, 13\] here",
    ),
    "names": (
        replace(MLP, make_model=partial(changed_mlp, rename=True)),
        {},
        r"Only in the model: layers\.2\.0\.weight \[3, 13\].*Only in the checkpoint: layers\.2\.weight \[3, 13\]",
    ),
    "optimizer": (replace(MLP, make_optimizer=SGD), {}, "the state of AdamW, but the optimizer is SGD"),
    "scheduler": (MLP, {"lr_scheduler": lr_scheduler.LinearLR}, "ExponentialLR, but the scheduler is LinearLR"),
    "one rank's scheduler": (MLP, {"lr_scheduler": partial(Fussy, gamma=0.9)}, "On rank 1: The scheduler refuses"),
}


def refuse(folder, case):
    run, options, message = REFUSALS[case]
    engine = run.engine(3, **options)

    def snapshot():
        return [state_of(engine), torch.get_rng_state(), getattr(engine.lr_scheduler, "last_epoch", 0)]

    before = snapshot()
    with pytest.raises(sw.CheckpointError, match=message):
        engine.load_checkpoint(folder)
    assert_identical(snapshot(), before)


@pytest.mark.parametrize("case", REFUSALS)
def test_what_does_not_fit_is_refused_with_nothing_changed(case, tmp_path):
    save(tmp_path, lr_scheduler=DECAY)
    run_ranks(2, refuse, tmp_path, case)


def test_a_load_that_is_not_strict_takes_what_both_have(tmp_path):
    saved = save(tmp_path)
    engine = REFUSALS["names"][0].engine(3)
    before = state_of(engine)["weights"]
    with logged() as warnings:
        engine.load_checkpoint(tmp_path, load_module_strict=False)
    loaded = state_of(engine)
    assert_identical(loaded["weights"], {name: saved["weights"].get(name, before[name]) for name in before})
    assert_identical(loaded["state"], {key: value for key, value in saved["state"].items() if "layers.0" in key})
    assert "layers.2.0.weight" in warnings[0]
    MLP.step(engine, 2)
    for run in (REFUSALS["shape"][0], LLAMA):
        with pytest.raises(sw.CheckpointError, match="another model"):
            run.engine(1).load_checkpoint(tmp_path, load_module_strict=False)


def load_through_function(folder, stage):
    def first_layer(src, dst):
        dst.layers[0].load_state_dict({"weight": src["layers.0.weight"], "bias": src["layers.0.bias"]})
        dst.layers[2].bias.fill_(len(src))

    engine = replace(MLP, make_model=partial(changed_mlp, 2), config=BF16).engine(stage)
    engine.load_checkpoint(folder, custom_load_fn=first_layer)
    return state_of(engine)["weights"]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_custom_function_loads_the_weights(stage, tmp_path):
    saved = save(tmp_path)
    for weights in run_ranks(2, load_through_function, tmp_path, stage):
        assert_identical(weights["layers.0.weight"], saved["weights"]["layers.0.weight"])
        assert weights["layers.2.bias"].tolist() == [4, 4]


def test_a_tie_fills_both_names_but_two_weights_do_not_fit_one(tmp_path):
    untied = replace(LLAMA, make_model=partial(models.llama, tie_word_embeddings=False))
    saved = save(tmp_path / "tied", LLAMA)
    engine = untied.engine(1)
    engine.load_checkpoint(tmp_path / "tied")
    assert_identical(state_of(engine)["weights"]["lm_head.weight"], saved["weights"]["model.embed_tokens.weight"])
    engine.save_checkpoint(tmp_path / "untied")
    with pytest.raises(sw.CheckpointError, match=r"Only in the checkpoint: lm_head\.weight"):
        LLAMA.engine(1).load_checkpoint(tmp_path / "untied")


def test_compiling_a_block_does_not_change_the_names(tmp_path):
    def compiled():
        model = models.MLP()
        model.layers[0] = torch.compile(model.layers[0])
        return model

    saved = save(tmp_path / "plain")
    engine = replace(MLP, make_model=compiled).engine(2)
    engine.load_checkpoint(tmp_path / "plain")
    engine.save_checkpoint(tmp_path / "compiled")
    assert b"_orig_mod" not in (tmp_path / "compiled" / "global_step2" / "manifest.json").read_bytes()
    plain = MLP.engine(3)
    plain.load_checkpoint(tmp_path / "compiled")
    assert_identical(state_of(plain), saved)


class Counting(models.MLP):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("scratch", torch.zeros(2), persistent=False)

    def forward(self, x, y):
        self.calls += 1
        self.scratch += 1
        return super().forward(x, y)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_checkpoint_holds_what_the_state_dict_does(tmp_path):
    run = replace(MLP, make_model=Counting)
    save(tmp_path, run)
    engine = run.engine(1)
    engine.load_checkpoint(tmp_path)
    assert (engine.calls, engine.scratch.tolist()) == (2, [0, 0])


def lora_llama():
    import peft

    return peft.get_peft_model(models.llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


LORA = replace(LLAMA, make_model=lora_llama)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize("config", [{}, BF16], ids=["fp32", "bf16"])
def test_an_adapters_checkpoint_is_small_and_resumes_on_its_base(config, tmp_path):
    run = replace(LORA, config=config)
    engine = trained(3, run=run)
    engine.save_checkpoint(tmp_path, "whole")
    engine.save_checkpoint(tmp_path, "adapter", exclude_frozen_parameters=True)
    frozen = sum(p.numel() * p.element_size() for p in engine.parameters() if not p.requires_grad)
    assert size_of(tmp_path / "whole") - size_of(tmp_path / "adapter") > frozen
    run.step(engine, 2)
    for tag, seed in [("adapter", 0), ("whole", 5)]:
        resumed = run.engine(2, models.seeded(lora_llama, seed=seed))
        resumed.load_checkpoint(tmp_path, tag)
        run.step(resumed, 2)
        assert_identical(state_of(resumed), state_of(engine))


def test_a_plain_models_checkpoint_fills_the_base_of_an_adapter(tmp_path):
    saved = trained(run=LLAMA)
    saved.save_checkpoint(tmp_path)
    engine = LORA.engine(3)
    with pytest.raises(sw.CheckpointError, match=r"Only in the model: \S*lora_A"):
        engine.load_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path, load_module_strict=False, load_module_only=True)
    assert_identical(engine(**LLAMA.batches[0]).logits, saved(**LLAMA.batches[0]).logits)


def save_every_way(run, folder):
    """Which ways wrote something, and the logits that it must give."""
    engine, written = trained(3, run=run), []

    def gathered(path):
        with sw.zero.GatheredParameters(list(engine.parameters())):
            if engine.global_rank == 0:
                engine.module.save_pretrained(path)

    def state_dict(path):
        (path / str(engine.global_rank)).mkdir(parents=True)
        torch.save(engine.module.state_dict(), path / str(engine.global_rank) / "state.pt")

    def save_pretrained(path):
        engine.module.save_pretrained(path / str(engine.global_rank))

    for way in (engine.export, gathered, state_dict, save_pretrained):
        try:
            way(folder / way.__name__)
            written.append(way.__name__)
        except sw.UsageError as error:
            if "engine.export" not in str(error):
                raise
    return written, engine(**run.batches[0]).logits.detach()


@pytest.mark.parametrize("run", [LLAMA, LORA], ids=["whole", "lora"])
def test_placeholders_are_never_saved_as_weights(run, tmp_path):
    import peft
    import safetensors.torch
    import transformers

    (written, logits), _ = run_ranks(2, save_every_way, run, tmp_path)
    assert {"export", "gathered"} <= set(written)
    files = [*tmp_path.rglob("*.safetensors"), *(tmp_path.rglob("state.pt") if "state_dict" in written else ())]
    assert {path.relative_to(tmp_path).parts[0] for path in files} == set(written)
    for path in files:
        if path.name == "adapter_model.safetensors":
            model = peft.PeftModel.from_pretrained(models.seeded(models.llama), path.parent)
        elif (path.parent / "config.json").exists():
            model = transformers.AutoModelForCausalLM.from_pretrained(path.parent)
        else:
            model = models.seeded(run.make_model, seed=5)
            model.load_state_dict(torch.load(path) if path.suffix == ".pt" else safetensors.torch.load_file(path))
        assert_equal(model(**run.batches[0]).logits, logits)
