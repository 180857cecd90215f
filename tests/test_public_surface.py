"""What is public is a promise, so it changes only on purpose."""

import inspect
import subprocess
import sys

import shardwise as sw


def test_every_public_name_resolves():
    for module in (sw, sw.nn, sw.policy, sw.utils, sw.zero):
        assert all(getattr(module, name) is not None for name in module.__all__)


def test_the_public_names_are_these():
    errors = "CheckpointError ConfigError DataError ModelError RankError ShardwiseError UsageError"
    engines = "Engine InferenceEngine OnDevice init_distributed init_inference initialize nn utils zero"
    policies = "Policy check_policy policy register_policy"
    quantizing = "Eigenvalue QuantizationReport curvature quantize"
    deepspeeds = "DeepSpeedEngine add_config_arguments get_accelerator tp_model_init"
    assert sorted(sw.__all__) == sorted(" ".join([errors, engines, policies, quantizing, deepspeeds]).split())


def test_importing_it_loads_no_torch():
    script = "import sys, shardwise, shardwise.ops.adam; assert not {'torch', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_initialize_takes_deepspeeds_arguments_in_their_order():
    parameters = inspect.signature(sw.initialize).parameters.values()
    assert [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD] == [
        *("args", "model", "optimizer", "model_parameters", "training_data", "lr_scheduler", "distributed_port"),
        *("mpu", "dist_init_required", "collate_fn", "config", "mesh_param", "config_params"),
    ]


def test_init_inference_takes_deepspeeds_arguments():
    assert list(inspect.signature(sw.init_inference).parameters) == ["model", "config", "policy", "kwargs"]
    own = {name for name in vars(sw.InferenceEngine) if not name.startswith("_")}
    adapters = {"load_adapter", "set_adapter", "merge_adapter", "unmerge_adapter", "delete_adapter", "active_adapter"}
    assert own == {"forward", "generate", "last_path", "train", *adapters}
