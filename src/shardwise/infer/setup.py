"""`init_inference`: checks everything that can be checked, and only then takes the model apart."""

import hashlib
import logging
import os
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import nn

from shardwise.comm import Mesh, get_mesh
from shardwise.config import ConfigSource
from shardwise.config.inference import InferenceConfig, load_inference_config
from shardwise.errors import ConfigError
from shardwise.infer.adapters.config import is_servable
from shardwise.infer.engine import InferenceEngine
from shardwise.infer.injection import Injection, check_untouched
from shardwise.layout import TENSOR
from shardwise.loading import activation_dtype, build_model, find_model, open_weights
from shardwise.models import ModelSource
from shardwise.policy import Policy, make_plan
from shardwise.policy.stacks import is_stacked
from shardwise.quant.targets import formats_for, warn_of_floats


def init_inference(
    model: nn.Module | str | os.PathLike[str] | ModelSource,
    config: ConfigSource | None = None,
    *,
    policy: Policy | None = None,
    **kwargs: Any,
) -> InferenceEngine:
    """Splits a model over `tensor_parallel={"tp_size": n}` ranks and fuses its layers, in place. All ranks call it.

    `model` is a module, which takes rank 0's values or those of `checkpoint=`, or it is a model's name.
    The keys of `config` and the keywords are DeepSpeed's, but the default dtype is the model's own.
    `dtype=torch.int8` or "int4" quantizes the weights as they are read.
    """
    with get_mesh().together("init_inference"):
        settings = load_inference_config(config, kwargs)
        _check_model_argument(model, settings)
    mesh = _mesh_for(settings)
    dtype = None if settings.dtype is None else getattr(torch, settings.dtype)
    if settings.quantization is not None:
        dtype = activation_dtype(mesh.device)
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        with mesh.together("init_inference, reading the weights"):
            checkpoint: Any = settings.checkpoint
            adapter = None
            if not isinstance(model, nn.Module):
                checkpoint = find_model(model, companions=False)
                # Unmerged where it can be: rounding the merged weights would erase much of it.
                if checkpoint.adapter is not None and is_servable(checkpoint.adapter):
                    adapter, checkpoint = checkpoint.adapter, checkpoint.adapter.base
                model = build_model(checkpoint, dtype)
            check_untouched(model)
            weights = open_weights(model, checkpoint, base_dir=settings.base_dir, policy=policy)
            stack.enter_context(closing(weights))
            plan = make_plan(
                model, mesh.size(TENSOR), policy, settings.injection_policy, any(map(is_stacked, model.modules()))
            )
            if formats := formats_for(model, settings.quantization, weights):
                dtype = dtype or activation_dtype(mesh.device)
            injection = Injection(model, plan, dtype, formats, mesh)
            facts = {
                "dtype": dtype,
                "dtype or quant": [(target.name, format) for target, format in formats.items()],
                "model (its tensors' names, shapes or dtypes)": _outline(model, mesh),
                "checkpoint= or meta device": [weights.provides(name) for name, _ in model.named_parameters()],
                "policy": plan,
            }
            _check_ranks_agree(mesh, facts)
            injection.placement.read_ahead(weights)
        with mesh.together("init_inference, splitting the model"):
            injection.commit(weights)
            weights.restore_extra_state()
    if formats and mesh.rank == 0:
        warn_of_floats(model, formats)
    graphs = settings.cuda_graph and mesh.device.type == "cuda"
    hints = [*settings.hints, *(["enable_cuda_graph"] if settings.cuda_graph and not graphs else [])]
    if hints and mesh.rank == 0:
        message = "These settings of init_inference are not needed, and change nothing: %s."
        logging.getLogger("shardwise").warning(message, ", ".join(hints))
    engine = InferenceEngine(model, injection.split, injection.group, mesh, policy, graphs)
    if adapter is not None:
        engine.load_adapter(adapter)
    return engine


def _check_model_argument(model: Any, settings: InferenceConfig) -> None:
    if not isinstance(model, nn.Module | str | os.PathLike | ModelSource):
        remedy = " Pass its `.model`." if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise ConfigError(
            f"init_inference takes a torch.nn.Module, a hub id or a folder, not a {type(model).__name__}.{remedy}"
        )
    if not isinstance(model, nn.Module) and settings.checkpoint is not None:
        raise ConfigError(
            f"The model {model.name if isinstance(model, ModelSource) else os.fspath(model)!r} has its own weights, "
            "so checkpoint= contradicts it. Leave one out, or "
            "build the model under OnDevice and pass that with checkpoint=."
        )


def _mesh_for(settings: InferenceConfig) -> Mesh:
    world = get_mesh()
    with world.together("init_inference, forming the groups"):
        _check_ranks_agree(world, {"tp_size": settings.tensor_size})
    return get_mesh(tensor=settings.tensor_size)


def _outline(model: nn.Module, mesh: Mesh) -> list[Any]:
    tensors = [*model.named_parameters(), *model.named_buffers()] if mesh.world_size > 1 else []
    return [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors]


def _check_ranks_agree(mesh: Mesh, facts: dict[str, Any]) -> None:
    digests = mesh.share([hashlib.sha256(repr(fact).encode()).hexdigest()[:16] for fact in facts.values()])
    for rank, theirs in enumerate(digests):
        for what, digest, first in zip(facts, theirs, digests[0], strict=True):
            if digest != first:
                raise ConfigError(f"Rank {rank} has another {what} than rank 0. Give every rank the same.")
