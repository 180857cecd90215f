"""What is public is a promise, so it changes only on purpose."""

import inspect

import shardwise as sw


def test_every_public_name_resolves():
    for module in (sw, sw.nn, sw.utils, sw.zero):
        assert all(getattr(module, name) is not None for name in module.__all__)


def test_initialize_takes_deepspeeds_arguments_in_their_order():
    parameters = inspect.signature(sw.initialize).parameters.values()
    assert [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD] == [
        *("args", "model", "optimizer", "model_parameters", "training_data", "lr_scheduler", "distributed_port"),
        *("mpu", "dist_init_required", "collate_fn", "config", "mesh_param", "config_params"),
    ]
