"""DeepSpeed's calls, after `import shardwise as deepspeed`."""

import argparse
import importlib.util
import json
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from shardwise.ops.adam import DeepSpeedCPUAdam, FusedAdam

import shardwise as deepspeed
from shardwise.compat import names
from shardwise.utils import zero_to_fp32
from tests.support.models import MLP, batches, llama, mixtral, seeded, token_batch, vector_batch
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, describe_engine

MLP_RUN = Run(MLP, batches(vector_batch))


def test_every_listed_name_resolves_by_import_and_by_attribute():
    for path, homes in names._MODULES.items():
        module = importlib.import_module(f"shardwise.{path}".rstrip("."))
        for home, listed in homes.items():
            assert all(getattr(module, name) is not None for name in names._spellings(home, listed))
    assert deepspeed.runtime.zero.partition_parameters.ZeroParamStatus is deepspeed.zero.ZeroParamStatus
    schedules = deepspeed.runtime.lr_schedules
    assert all(hasattr(schedules, name) for name in schedules.VALID_LR_SCHEDULES)


@pytest.mark.parametrize(
    ("statement", "kind", "message"),
    [
        ("import shardwise.sequence.layer", ImportError, "shardwise.sequence needs an attention layer"),
        ("from shardwise import PipelineModule; PipelineModule([])", ValueError, "pipeline parallelism"),
        (
            "deepspeed.runtime.zero.stage3.estimate_zero3_model_states_mem_needs_all_live()",
            ValueError,
            "`shardwise plan`",
        ),
        ("type('Mine', (deepspeed.pipe.PipelineModule,), {})()", ValueError, "pipeline parallelism"),
        ("deepspeed.zero.MiCS_Init", AttributeError, "mics_shard_size"),
        ("deepspeed.runtime.nonsense", AttributeError, "no shardwise.runtime.nonsense"),
        ("deepspeed.get_accelerator().nonsense", AttributeError, "no nonsense"),
        ("FusedAdam([{'params': MLP().parameters(), 'bias_correction': False}])", ValueError, "bias_correction"),
    ],
)
def test_what_is_missing_is_refused_by_name(statement, kind, message):
    with pytest.raises(kind, match=message) as caught:
        exec(statement)
    assert isinstance(caught.value, deepspeed.ShardwiseError)


def test_a_probe_for_what_is_missing_gets_its_answer():
    assert importlib.util.find_spec("shardwise.ops.op_builder") is None
    assert not hasattr(deepspeed.zero, "MiCS_Init")
    assert not isinstance(MLP(), deepspeed.runtime.pipe.module.PipelineModule)


def train_counting_fused_steps(run):
    with mock.patch.object(torch.optim.Adam, "_init_group", side_effect=AssertionError("took torch's step")):
        return run.train(3)


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (FusedAdam, torch.optim.AdamW),
        (partial(FusedAdam, adam_w_mode=False), torch.optim.Adam),
        (DeepSpeedCPUAdam, torch.optim.AdamW),
        (partial(DeepSpeedCPUAdam, adamw_mode=False), torch.optim.Adam),
    ],
)
def test_the_adams_equal_torchs_and_take_the_fused_step(ours, plain):
    options = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.3, "betas": (0.8, 0.9)}
    expected = Run(MLP, MLP_RUN.batches, partial(plain, **options)).reference()
    run = Run(MLP, MLP_RUN.batches, partial(ours, **options))
    assert_equal(run.reference(), expected)
    for result in run_ranks(2, train_counting_fused_steps, run):
        assert_equal(result, expected)


def checkpointed(model, batch, step, rank):
    return deepspeed.checkpointing.checkpoint(model, batch["x"], batch["y"])


def test_checkpointing_recomputes_and_changes_no_result():
    model, calls = MLP(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    checkpointed(model, vector_batch(2), 0, 0).backward()
    assert len(calls) == 2
    for result in run_ranks(2, Run(MLP, MLP_RUN.batches, compute_loss=checkpointed).train, 3):
        assert_equal(result, MLP_RUN.reference())


def train_compiled(run, stage):
    engine, graphs = run.engine(stage), []
    torch.compiler.reset()
    engine.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    result = describe_engine(engine, [run.step(engine, step) for step in range(len(run.batches))])
    assert graphs
    return result


@pytest.mark.parametrize(
    ("run", "stage"),
    [(MLP_RUN, 3), (MLP_RUN, 2), pytest.param(Run(llama, batches(token_batch)), 3, marks=pytest.mark.exhaustive)],
)
def test_a_compiled_engine_trains_the_same(run, stage):
    for result in run_ranks(2, train_compiled, run, stage):
        assert_equal(result, run.reference())


def consolidate_split_weights(stage, keys):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}, **keys}
    engine = deepspeed.initialize(model=seeded(mixtral), config=config)[0]
    state = engine._consolidated_16bit_state_dict()
    deepspeed.comm.barrier()
    return state


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    "keys", [{"tensor_parallel": {"autotp_size": 2}}, {"expert_parallel": {"enabled": True, "autoep_size": 2}}]
)
def test_split_weights_come_whole_to_the_first_rank(stage, keys):
    state, others = run_ranks(2, consolidate_split_weights, stage, keys)
    assert_equal(state, dict(seeded(mixtral).state_dict()))
    assert ({type(value) for value in state.values()}, others) == ({torch.Tensor}, None)


def use_comm():
    engine, comm = MLP_RUN.engine(3), deepspeed.comm
    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    assert (comm.get_rank(), comm.get_world_size()) == (dist.get_rank(), 2)
    state = engine._zero3_consolidated_16bit_state_dict() if comm.get_rank() == 0 else None
    comm.barrier()  # torch's own would hang, since rank 0 needs the other's shards
    total = torch.tensor(comm.get_rank() + 1.0)
    comm.all_reduce(total, op=comm.ReduceOp.SUM)
    with pytest.raises(deepspeed.RankError, match=r"barrier, rank 1 is in torch\.distributed\.all_reduce"):
        comm.all_reduce(total) if comm.get_rank() else comm.barrier()
    return total, state


def test_comm_lends_shards_and_notices_different_calls():
    (total, state), _ = run_ranks(2, use_comm)
    assert total == 3
    torch.testing.assert_close(state, dict(seeded(MLP).state_dict()))


def use_local_values():
    engine, utils = MLP_RUN.engine(3), deepspeed.utils
    weight, rank = engine.module.layers[0].weight, dist.get_rank()
    MLP_RUN.step(engine, 0)
    engine.backward(engine(**MLP_RUN.batches[0]))
    rows = slice(*[(0, 7), (7, 13)][rank])
    for kind, key in (("fp32_param", ()), ("grad", ()), ("optimizer_state", ("exp_avg",))):
        full, local = getattr(utils, f"safe_get_full_{kind}"), getattr(utils, f"safe_get_local_{kind}")
        before = full(weight, *key)
        torch.testing.assert_close(local(weight, *key), before[rows].flatten())
        getattr(utils, f"safe_set_local_{kind}")(weight, local(weight, *key) + rank, *key)
        before[7:] += 1
        torch.testing.assert_close(full(weight, *key), before)
    with pytest.raises(deepspeed.ConfigError, match="On rank 1: This rank keeps 42 elements"):
        utils.safe_set_local_grad(weight, torch.zeros(49))


def test_local_getters_and_setters():
    run_ranks(2, use_local_values)


def train_split(run):
    model = deepspeed.tp_model_init(seeded(llama), tp_size=2, dtype=torch.float32)
    optimizer, config = run.make_optimizer(model.parameters()), {"train_batch_size": 12, "gradient_clipping": 0}
    with pytest.raises(deepspeed.ConfigError, match="Keep one"):
        deepspeed.initialize(model=model, config=config | {"tensor_parallel": {"autotp_size": 1}})
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert (engine.dp_world_size, engine.mp_world_size) == (1, 2)
    return describe_engine(engine, [run.step(engine, 0)])


def test_tp_model_init_splits_the_model():
    run = Run(llama, batches(token_batch, steps=1))
    for result in run_ranks(2, train_split, run):
        assert_equal(result, run.reference())


def test_a_script_with_no_launcher_saves_and_reads_fp32_weights(tmp_path):
    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "optimizer": {"type": "Adam"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(tmp_path / "config.json")])
    engine, *_ = deepspeed.initialize(args, seeded(llama))
    engine.backward(engine(**{key: value.to(engine.device) for key, value in token_batch(2).items()}).loss)
    engine.step()
    deepspeed.comm.barrier()
    engine.save_checkpoint(tmp_path / "run")
    named = engine.module.named_parameters(remove_duplicate=False)
    expected = {name: deepspeed.utils.safe_get_full_fp32_param(param).cpu() for name, param in named}
    same = partial(torch.testing.assert_close, expected=expected, rtol=0, atol=0)
    same(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path / "run"))
    same(dict(zero_to_fp32.load_state_dict_from_zero_checkpoint(llama(), tmp_path / "run").state_dict()))
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "run", tmp_path / "pickled")
    same(torch.load(tmp_path / "pickled" / "pytorch_model.bin"))
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "run", tmp_path / "safe", "40KB", True)
    files = list(Path(tmp_path, "safe").glob("*.safetensors"))
    assert len(files) > 1
    same({name: tensor for file in files for name, tensor in load_file(file).items()})
    with pytest.raises(deepspeed.CheckpointError, match="no place"):
        zero_to_fp32.load_state_dict_from_zero_checkpoint(MLP(), tmp_path / "run")


def test_small_helpers():
    repeating = deepspeed.utils.RepeatingLoader([1, 2])
    assert [next(repeating) for _ in range(5)] == [1, 2, 1, 2, 1]
    with pytest.raises(deepspeed.DataError, match="no batch"):
        next(deepspeed.utils.RepeatingLoader([]))
    model = MLP()
    assert deepspeed.utils.set_z3_leaf_modules(model, ["ReLU", torch.nn.Sequential]) == [model.layers, model.layers[1]]
    device = deepspeed.get_accelerator()
    assert device.on_accelerator(torch.ones(1, device=device.current_device_name()))
    assert 0 <= device.memory_allocated() < device.total_memory()
