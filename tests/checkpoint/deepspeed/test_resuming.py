"""An engine goes on from DeepSpeed's checkpoints: real ones where they are at hand, and synthetic ones."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwise as sw
from shardwise.errors import CheckpointError
from tests.checkpoint.deepspeed.synthetic import Net, Trained, batch, flip_a_bit_of, save, two_groups
from tests.support.models import llama, loss_of, seeded
from tests.support.ranks import run_ranks
from tests.support.training import assert_equal, assert_identical, describe, describe_engine, rows_of

FIXTURES = Path(__file__).resolve().parents[3].parent / "shared" / "fixtures" / "deepspeed"
REAL = ["zero1-fp32-w2", "zero2-bf16-w2", "zero3-fp32-w2", "universal-from-zero2", "universal-from-zero3"]
needs_fixtures = pytest.mark.skipif(not FIXTURES.is_dir(), reason="needs checkpoints written by real DeepSpeed")


def resume_real(folder, stage):
    run, config = (json.loads((folder / name).read_text()) for name in ("run.json", "ds_config.json"))
    with sw.OnDevice(dtype=torch.float32):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder))
    params = dict(model.named_parameters())
    config = {key: value for key, value in config.items() if "batch" not in key and "accumulation" not in key}
    config |= {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
    config["optimizer"]["params"] |= {"lr": 1.0, "weight_decay": 0.5}  # the checkpoint's must win
    groups = [{"params": [params[name] for name in group["params"]]} for group in run["param_groups"]]
    engine = sw.initialize(model=model, model_parameters=groups, config=config)[0]
    engine.load_checkpoint(folder)
    state = {f"weight/{name}": sw.utils.safe_get_full_fp32_param(p).clone() for name, p in params.items()}
    for key in ("exp_avg", "exp_avg_sq"):
        state |= {f"{key}/{name}": sw.utils.safe_get_full_optimizer_state(p, key).clone() for name, p in params.items()}
    steps, curve = engine.global_steps, []
    for step in run["steps"][run["step"] :]:
        tokens, rates = torch.tensor(step["input_ids"]), engine.get_lr()
        if len(tokens) % engine.world_size == 0:  # otherwise every rank runs the whole batch
            tokens = tokens.chunk(engine.world_size)[engine.global_rank]
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        curve.append((loss.item(), engine.get_global_grad_norm(), rates))
    return state, steps, curve


@needs_fixtures
@pytest.mark.parametrize(("world", "stage"), [(1, 1), (2, 2), (3, 3)])
@pytest.mark.parametrize("name", REAL)
def test_training_continues_on_deepspeeds_curve(name, world, stage):
    folder = FIXTURES / name
    run = json.loads((folder / "run.json").read_text())
    results = run_ranks(world, resume_real, folder, stage)
    for state, steps, _ in results:
        assert_identical(state, load_file(folder / "expected.safetensors"))
        assert steps == run["step"]
    # Losing the moments would move the last loss by 1e-2 in fp32, and in bf16 its norm by 0.1.
    loss_error, norm_error = (2e-3, 2e-2) if "zero2" in name else (1e-5, 1e-4)
    for index, step in enumerate(run["steps"][run["step"] :]):
        losses, norms, rates = zip(*(curve[index] for _, _, curve in results), strict=True)
        assert sum(losses) / world == pytest.approx(step["loss"], abs=loss_error)
        assert step["grad_norm"] is None or norms[0] == pytest.approx(step["grad_norm"], abs=norm_error)
        assert rates[0] == step["lr"]


def engine_for(make_model, make_scheduler=None, stage=3, **config):
    model = seeded(make_model, seed=7)
    optimizer = two_groups(model)
    config |= {"train_batch_size": 6, "gradient_clipping": 0, "zero_optimization": {"stage": stage}}
    scheduler = make_scheduler and make_scheduler(optimizer)
    return sw.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def resume(folder, make_model, make_scheduler):
    engine = engine_for(make_model, make_scheduler)
    _, client_state = engine.load_checkpoint(folder)
    loaded = torch.utils._pytree.tree_map(torch.clone, describe_engine(engine))
    for step in (3, 4):
        engine.backward(loss_of(engine(**rows_of(batch(step), engine.global_rank, engine.world_size))))
        engine.step()
    return loaded, describe_engine(engine), client_state


def check_resumes(trained, folder, world):
    def now():
        return describe(trained.model, trained.optimizer, (), torch.Tensor.detach, lambda p, k: states[p][k])

    states = trained.optimizer.state
    results = run_ranks(world, resume, folder, trained.make_model, trained.make_scheduler)
    for loaded, _, client_state in results:
        assert_identical(loaded, now())
        assert client_state == trained.entries
    for step in (3, 4):
        trained.step(step)
    for _, later, _ in results:
        assert_equal(later, now())


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("kind", ["zero2", "zero3", "stage0", "universal"])
def test_a_synthetic_run_goes_on_as_in_pytorch(kind, world, tmp_path):
    trained = Trained(make_scheduler=partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[2, 4]), entries={"a": 1})
    getattr(trained, kind)(tmp_path, *([2] if kind.startswith("zero") else []))
    check_resumes(trained, tmp_path, world)


def test_an_elastic_checkpoint_takes_its_rate_from_the_schedule(tmp_path):
    trained = Trained(make_scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5))
    check_resumes(trained, trained.zero2(tmp_path, 2, elastic=True), 1)
    model = Net()
    engine = sw.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config={"train_batch_size": 1})[
        0
    ]
    with pytest.raises(CheckpointError, match="another optimizer, but the optimizer is SGD"):
        engine.load_checkpoint(tmp_path)


@pytest.mark.parametrize("within", ["", "checkpoint-3"])
def test_a_checkpoint_of_the_trainer_resumes(within, tmp_path):
    cosine = partial(transformers.get_cosine_schedule_with_warmup, num_warmup_steps=2, num_training_steps=8)
    trained, folder = Trained(llama, make_scheduler=cosine), tmp_path / "checkpoint-3"
    trained.entries = {"lr_scheduler": None}  # the Trainer keeps its schedule to itself
    trained.zero2(folder, 2)
    trained.entries = {}
    trained.model.save_pretrained(folder)
    save(trained.scheduler.state_dict(), folder / "scheduler.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 3}')
    check_resumes(trained, tmp_path / within, 3)


def resume_in_fp16(folder):
    warm_up = {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_type": "linear"}}
    engine = engine_for(Net, fp16={"enabled": True, "loss_scale_window": 8}, scheduler=warm_up)
    engine.load_checkpoint(folder)
    seen = []
    for step in range(2):
        seen.append((engine.optimizer.loss_scale, engine.get_lr()[0]))
        engine.backward(engine(**batch(step)))
        engine.step()
    return [*seen, (engine.optimizer.loss_scale, engine.get_lr()[0])], engine.global_steps, engine.skipped_steps


def test_deepspeeds_schedule_and_loss_scale_go_on(tmp_path):
    scaler = {"cur_scale": 64.0, "cur_iter": 40, "last_overflow_iter": 32, "cur_hysteresis": 1}
    trained = Trained(dtype=torch.float16, scaler=scaler, entries={"lr_scheduler": {"last_batch_iteration": 2}})
    ((seen, steps, skipped),) = run_ranks(1, resume_in_fp16, trained.zero2(tmp_path, 2))
    assert seen == [(64, pytest.approx(0.002)), (64, pytest.approx(0.003)), (128, pytest.approx(0.004))]
    assert (steps, skipped) == (6, 1)


def fail_to_load(folder):
    engine = engine_for(Net)
    before = torch.utils._pytree.tree_map(torch.clone, describe_engine(engine))
    with pytest.raises(CheckpointError) as failure:
        engine.load_checkpoint(folder)
    assert_identical(describe_engine(engine), before)
    return str(failure.value), engine.global_steps


@pytest.mark.parametrize("harm", ["bit", "missing"])
def test_damage_is_named_on_every_rank_before_anything_changes(harm, tmp_path):
    trained = Trained()
    path = trained.optimizer_file(trained.zero3(tmp_path, 2), 0)
    if harm == "bit":
        flip_a_bit_of(trained.value("back.weight", "exp_avg"), path)
    else:
        path.unlink()
    for message, steps in run_ranks(3, fail_to_load, tmp_path):
        assert path.name in message
        assert steps == 0
