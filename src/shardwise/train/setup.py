"""`initialize`: checks everything that can be checked, and only then takes the model apart."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise.comm import Mesh, get_mesh
from shardwise.config import Config, ConfigSource, load_config
from shardwise.config.resolve import CutBatches
from shardwise.errors import ConfigError, UsageError
from shardwise.layout import EXPERT, SEQUENCE, TENSOR
from shardwise.loading import open_source
from shardwise.materialize.buffers import place_buffers
from shardwise.models import ModelSource
from shardwise.nn.frozen import is_injected
from shardwise.nn.packed_base import install_packed
from shardwise.parallel.blocks import agree_by_block
from shardwise.parallel.experts import ExpertParallel
from shardwise.parallel.experts.balance import balance_globally
from shardwise.parallel.sequence.blocks import SequenceParallel
from shardwise.parallel.sequence.cut_batches import take_cut_batches
from shardwise.parallel.tensor_parallel import TensorParallel, check_not_split
from shardwise.policy import Policy, find_blocks, make_plan
from shardwise.policy.plan import Plan
from shardwise.train.engine import HALF_DTYPES, Engine
from shardwise.train.generation import HybridGeneration
from shardwise.train.loader import Loader
from shardwise.train.memory_errors import pointing_to_plan
from shardwise.train.moq import prepare_moq
from shardwise.train.offload.offloader import Offloader
from shardwise.train.optim.elementwise import check_shardable
from shardwise.train.optim.optimizers import build_optimizer
from shardwise.train.optim.schedules import build_scheduler
from shardwise.train.optim.update import choose_packed_state, optimized_params
from shardwise.train.passes.blocks import BlockRunner
from shardwise.train.passes.heads import LazyHeads
from shardwise.train.zero.access.state import check_state
from shardwise.train.zero.access.views import find_views
from shardwise.train.zero.params import ShardedParam, make_units
from shardwise.train.zero.placement import check_placeable, place_parameters
from shardwise.train.zero.state import Zero, owner_of


@pointing_to_plan()
def initialize(
    model: nn.Module,
    config: ConfigSource,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    *,
    weights: str | os.PathLike[str] | ModelSource | None = None,
    seed: int = 0,
    policy: Policy | None = None,
    blank: bool = False,
    engine_class: type[Engine] = Engine,
    batches_are_cut: CutBatches = None,
) -> tuple[Engine, Optimizer | None, Loader | None, Any]:
    """Collective. What `shardwise.initialize` does, once it has read DeepSpeed's arguments.

    If `blank`, the weights that are on meta start as zeros, for a checkpoint to fill.
    """
    mesh = get_mesh()
    with mesh.together("initialize"), ExitStack() as stack:
        settings = replace(load_config(config, mesh.world_size), batches_are_cut=batches_are_cut)
        if len({tuple(sizes) for sizes in mesh.share([settings.sequence_size, settings.expert_size])}) > 1:
            raise ConfigError("The ranks have different sequence- or expert-parallel sizes. Give every rank the same.")
        if batches_are_cut and settings.step.global_balance_loss:
            raise ConfigError(
                "shardwise.global_balance_loss needs whole rows, and DeepSpeed's Ulysses cuts them in the loader. "
                "Remove it, or set sequence_parallel_size in place of the mpu."
            )
        mesh = get_mesh(settings.shard_size, sequence=settings.sequence_size, tensor=settings.tensor_size)
        of_experts = mesh.of_experts(settings.expert_size)
        earlier = _earlier_engines(model)
        check_placeable(model)
        source = stack.enter_context(closing(open_source(model, weights, seed, policy=policy)))
        views = find_views(model)
        blocks, dtype = find_blocks(model, policy), HALF_DTYPES[settings.precision]
        plan = make_plan(model, mesh.size(TENSOR), policy) if mesh.size(TENSOR) > 1 else Plan(1)
        experts = ExpertParallel(model, of_experts.group(EXPERT), settings.experts)
        split = TensorParallel(model, experts.without_experts(plan), mesh.group(TENSOR))
        sequence = SequenceParallel(model, blocks, mesh.group(SEQUENCE), speaks=mesh.rank == 0)
        units = make_units(model, blocks, dtype, mesh, settings.stage, split, experts)
        params = {id(sharded.param): sharded for unit in units for sharded in unit.params}
        moq = prepare_moq(model, blocks, params, settings, seed)
        optimizer = _make_optimizer(optimizer, model, model_parameters, settings)
        trained = []
        if optimizer is not None:
            _follow_untied(optimizer, source.untied)
            in_parts = mesh.size(TENSOR) > 1 or any(sharded.is_partitioned for sharded in params.values())
            check_shardable(optimizer, in_parts, settings.allow_untested_optimizer)
            check_state(optimizer, params)
            if settings.step.optimizer_state == "int8":
                choose_packed_state(optimizer, params)
            trained = [sharded for _, sharded in optimized_params(optimizer, params) if sharded.param.requires_grad]
        scheduler = _make_scheduler(lr_scheduler, optimizer, settings)
        make_loader = _loader_maker(settings, mesh, collate_fn, seed)
        loader = None if training_data is None else make_loader(training_data)
        offloader = Offloader(settings, mesh)

        with offloader.reserving(params.values(), trained, optimizer):
            _check_ranks_agree(mesh, settings, list(params.values()), trained, source, seed)
        for zero in earlier:
            zero.release()
        place_buffers(model, source, dtype, mesh)
        place_parameters(units, set(trained), source, mesh, settings.stage, offloader, blank)
        source.close()
        split.install()
        install_packed(model)
        zero = Zero(model, blocks, units, mesh, settings, offloader, optimizer)
        if not batches_are_cut:  # or the ranks may evaluate apart
            unshard = None if zero.stage3 is None else zero.stage3.unshard
            gates = agree_by_block(blocks, mesh.group(SEQUENCE, TENSOR), unshard)
            zero.attachments += gates if mesh.size(TENSOR) == 1 else ()  # split layers stay split
        hints = [*settings.hints, *_set_up_passes(model, blocks, zero, settings, sequence, experts)]
        generation = _hybrid_generation(model, zero, settings, policy, hints)
        for view in views:
            view.restore()
        engine = engine_class(model, zero, settings, scheduler, source, make_loader, moq, experts)
        engine.training_dataloader, engine.generation = loader, generation
        source.restore_extra_state()
    if hints and mesh.rank == 0:
        logging.getLogger("shardwise").warning(
            "These keys of the config are not needed, and change nothing: %s.", ", ".join(hints)
        )
    return engine, optimizer, loader, scheduler


def _set_up_passes(
    model: nn.Module,
    blocks: dict[str, nn.Module],
    zero: Zero,
    settings: Config,
    sequence: SequenceParallel,
    experts: ExpertParallel,
) -> Iterator[str]:
    """Takes over the `forward` of modules, from the inside out. Yields the keys that have nothing to act on."""
    step, mesh = settings.step, zero.mesh
    zero.attachments += experts.install()
    yield from (f"expert_parallel.{key} (the model's own router chooses)" for key in experts.unchecked_keys)
    if step.offload_activations and not zero.offloader.is_apart:
        step = step.model_copy(update={"offload_activations": False})
        yield "shardwise.offload_activations (a CPU rank is in the host's memory)"
    if step.compile or step.recompute != "none" or step.offload_activations:
        zero.attachments += BlockRunner(model, blocks, zero, step, [each.module for each in experts.layers]).attachments
    zero.attachments += sequence.install(checks_calls=mesh.size(TENSOR) == 1 and not settings.batches_are_cut)
    if settings.batches_are_cut:
        zero.attachments += take_cut_batches(sequence, settings.batches_are_cut == "always")
    shares_loss = sequence.group.size > 1 and not settings.batches_are_cut
    if step.fused_loss or shares_loss:
        heads = LazyHeads(model, sequence.group if shares_loss else None)
        zero.attachments += heads.overrides
        zero.before_change.append(heads.freeze)
        if step.fused_loss and not heads.overrides:
            yield "shardwise.fused_loss (the model has no lm_head that is a plain linear layer)"
    if step.global_balance_loss and mesh.data_size > 1:
        zero.attachments += (balancing := list(balance_globally(model, mesh)))
        if not balancing:
            yield "shardwise.global_balance_loss (the model has no balance loss)"


def _hybrid_generation(
    model: nn.Module, zero: Zero, settings: Config, policy: Policy | None, hints: list[str]
) -> HybridGeneration | None:
    by_default = settings.stage == 3 and settings.offload_param.device == "none"  # or there is no room for the weights
    if not (settings.hybrid_engine or (settings.hybrid_engine is None and by_default)):
        return None
    is_split = settings.tensor_size * settings.sequence_size * settings.expert_size > 1
    is_packed = any(sharded.packing is not None for sharded in zero.params.values())
    generation = None if is_split or is_packed else HybridGeneration(model, zero, policy, bool(settings.hybrid_engine))
    zero.attachments += generation.overrides if generation else ()
    if settings.hybrid_engine and not (generation and generation.overrides):
        hints.append("hybrid_engine (the model has no generate, or its layers are split or packed)")
    return generation


def _earlier_engines(model: nn.Module) -> set[Zero]:
    """A new engine takes a model over from an old one, as when a notebook's cell runs again."""
    if is_injected(model):
        raise UsageError("This model has been through init_inference, so it cannot train. Build it anew.")
    check_not_split(model)
    earlier = {zero for param in model.parameters() if (zero := owner_of(param)) is not None}
    if any(zero.stage3 is not None or zero.weights for zero in earlier):
        raise UsageError("This model is already sharded by an engine. Use that engine, or build the model anew.")
    return earlier


def _make_optimizer(given: Any, model: nn.Module, chosen: Iterable[Any] | None, settings: Config) -> Optimizer | None:
    parameters = model.parameters() if chosen is None else chosen
    if given is None:
        return None if settings.optimizer is None else build_optimizer(settings.optimizer, list(parameters), model)
    made = given(list(parameters)) if callable(given) and not isinstance(given, Optimizer) else given
    if not isinstance(made, Optimizer):
        raise ConfigError(
            f"optimizer= takes a torch optimizer or a function that makes one, not {type(made).__name__}."
        )
    return made


def _follow_untied(optimizer: Optimizer, untied: Iterable[tuple[Any, nn.Parameter]]) -> None:
    """A head that the weights part from the embedding trains as the embedding does."""
    held = {id(param): group for group in optimizer.param_groups for param in group["params"]}
    for tied, own in untied:
        if id(own) not in held and (group := held.get(id(tied))) is not None:
            group["params"].append(own)
            if "param_names" in group:
                group["param_names"].append("untied")


def _make_scheduler(given: Any, optimizer: Optimizer | None, settings: Config) -> Any:
    if given is None and settings.scheduler is None:
        return None
    if optimizer is None:
        raise ConfigError("There is a scheduler but no optimizer. Give one, as optimizer= or in the config.")
    if given is None and settings.scheduler is not None:
        return build_scheduler(settings.scheduler, optimizer)
    made = given(optimizer) if callable(given) and (isinstance(given, type) or not hasattr(given, "step")) else given
    if not hasattr(made, "step") or getattr(made, "optimizer", optimizer) is not optimizer:
        raise ConfigError(
            "lr_scheduler= must be a scheduler of the optimizer that the engine uses. With an optimizer from the "
            "config, pass a function that takes the optimizer and returns the scheduler."
        )
    return made


def _loader_maker(settings: Config, mesh: Mesh, usual_collate_fn: Any, seed: int) -> Callable[..., Loader]:
    def make_loader(dataset: Any, batch_size: int | None = None, collate_fn: Any = None) -> Loader:
        return Loader(
            dataset,
            micro_batch_size=batch_size or settings.micro_batch_size,
            data_rank=mesh.data_rank,
            data_size=mesh.data_size,
            collate_fn=collate_fn or usual_collate_fn,
            drop_last=settings.drop_last,
            seed=seed,
        )

    return make_loader


def _check_ranks_agree(
    mesh: Mesh,
    settings: Config,
    params: Sequence[ShardedParam],
    trained: Sequence[ShardedParam],
    source: Any,
    seed: int,
) -> None:
    facts = {
        "tensor-parallel size": settings.tensor_size,
        "config": [settings.stage, settings.precision, settings.accumulation_steps, settings.clip_norm, settings.fp16],
        "model (its parameters' names, shapes or dtypes)": [(s.name, s.layout.shape, s.dtype) for s in params],
        "shardwise block": settings.step,
        "offload device": [settings.offload_optimizer.device, settings.offload_param.device],
        "quantization config": settings.moq,
        "policy": [(sharded.unit.name, sharded.layout.cut) for sharded in params],
        "optimizer or set of frozen parameters": [settings.optimizer, *(sharded.name for sharded in trained)],
        "weights= or meta device": [source.provides(sharded.name) for sharded in params],
        "seed": seed,
    }
    digests = mesh.share({what: hashlib.sha256(repr(fact).encode()).hexdigest()[:16] for what, fact in facts.items()})
    for rank, theirs in enumerate(digests):
        for what, digest in theirs.items():
            if digest != digests[0][what]:
                raise ConfigError(f"Rank {rank} has another {what} than rank 0. Give every rank the same.")
