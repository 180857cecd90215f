"""The private names of torch that we cannot do without. No other module uses one, and each has a test."""

import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._library.effects import EffectType
from torch._subclasses import fake_tensor
from torch.utils import _device, _python_dispatch, _pytree

T = TypeVar("T")
_C: Any = torch._C

tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
TorchDispatchMode = _python_dispatch.TorchDispatchMode
FakeTensorMode, DataDependentOutputException = fake_tensor.FakeTensorMode, fake_tensor.DataDependentOutputException
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_
foreach_copy_, foreach_add_, chunk_cat = torch._foreach_copy_, torch._foreach_add_, torch._chunk_cat
assert_async = torch._assert_async
GROUPED_MM: Any = torch.ops.aten._grouped_mm.default  # what `functional.grouped_mm` comes to
cpu_attention: Any = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default  # it gives the log-sums too
cpu_attention_backward: Any = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
NATIVE_LIBRARY: str = _C.__file__
SAVING_METHOD = "_save_to_state_dict"  # of a module: it lists its own tensors
# What the compiler asks of each tensor that it is given.
DESCRIBING_METHODS = {Tensor._is_view, Tensor.stride, Tensor.storage_offset, Tensor.untyped_storage}
trunc_normal_ = nn.init._no_grad_trunc_normal_  # behind the public function, which a tensor subclass never sees


# Modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which can be changed without its hooks and checks. So too the next two."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def forward_hooks(module: nn.Module | None) -> list[Callable[..., Any]]:
    """Those before the call and after it. With no module, those of all modules."""
    if module is None:
        return [
            *nn.modules.module._global_forward_pre_hooks.values(),
            *nn.modules.module._global_forward_hooks.values(),
        ]
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


@contextmanager
def without_always_call(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Compiled code checks the ids of such hooks, and so would serve only one of many equal modules."""
    with ExitStack() as undo:
        for table in filter(None, (module._forward_hooks_always_called for module in modules)):
            undo.callback(table.update, dict(table))
            table.clear()
        yield


@contextmanager
def only_forward_hooks(modules: Iterable[nn.Module], keep: Callable[[Any], bool]) -> Iterator[None]:
    with ExitStack() as undo:
        for module in modules:
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                if not all(map(keep, (table := vars(module)[name]).values())):
                    undo.callback(vars(module).__setitem__, name, table)
                    vars(module)[name] = type(table)(item for item in table.items() if keep(item[1]))
        yield


def backward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def state_dict_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._state_dict_hooks.values())


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """After an update that went past its `step`. Torch's schedulers would warn that it has never stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` was replaced on this object, other than by the wrapper that torch's schedulers put on."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")


def is_compiled(function: Callable[..., Any]) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


# Tensors and their storage


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def version_of(tensor: Tensor) -> int:
    """Grows with each edit in place. An inference tensor counts none."""
    return 0 if tensor.is_inference() else tensor._version


def storage_address(tensor: Tensor) -> int:
    """The identity of its storage, which is not where the data lies. 0 if it has none."""
    return _C._storage_address(tensor) if _C._has_storage(tensor) else 0


def storage_users(storage: torch.UntypedStorage) -> int:
    """The tensors on it, and one for the Python object."""
    return _C._storage_Use_Count(storage._cdata)


def tensor_users(tensor: Tensor) -> int:
    """More than one if a graph has saved it."""
    return tensor._use_count()  # type: ignore[attr-defined]


def grad_hooks(tensor: Tensor) -> dict[int, Any]:
    """The table behind `register_hook`."""
    with plain_subclasses():
        return tensor._backward_hooks or {}


def accumulation_hooks(tensor: Tensor) -> dict[int, Any]:
    """The table behind `register_post_accumulate_grad_hook`."""
    with plain_subclasses():
        return tensor._post_accumulate_grad_hooks or {}


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Each keeps its Python object, class and attributes, which `torch.utils.swap_tensors` would trade too."""
    _C._swap_tensor_impl(tensor, other)


def refill(tensor: Tensor, other: Tensor) -> None:
    """The same, and the hooks of `tensor` stay on."""
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    swap_contents(tensor, other)
    for name, registered in hooks.items():
        if registered is not None:  # autograd learns of them only when they are assigned
            setattr(tensor, name, registered)


def can_assign_data(tensor: Tensor, data: Tensor) -> bool:
    return torch._has_compatible_shallow_copy_type(tensor, data)


def make_subclass(kind: Any, data: Tensor, requires_grad: bool = False) -> Any:
    return Tensor._make_subclass(kind, data, requires_grad)


def make_wrapper(kind: Any, shape: Any, strides: Any = None, offset: Any = None, **options: Any) -> Any:
    """A tensor with no data, whose class answers every operator."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, offset, **options)


def forbid_data_ptr(tensor: Tensor) -> None:
    _C._set_throw_on_mutable_data_ptr(tensor)


# Dispatch

no_torch_function: Any = _C._disabled_torch_function_impl  # as a class's `__torch_function__`
plain_subclasses: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
torch_function_off: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
torch_function_on: Callable[[], AbstractContextManager[None]] = _C._EnableTorchFunction
torch_dispatch_off: Callable[[], AbstractContextManager[None]] = _C._DisableTorchDispatch
autocast_off: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast
dispatch_modes_off = _python_dispatch._disable_current_modes
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
is_tracing: Callable[[], bool] = _C._is_tracing


def default_device() -> torch.device | None:
    """That of the innermost `with torch.device(...)`, or of `torch.set_default_device`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, _device.DeviceContext)), None)


in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active


def is_transformed() -> bool:
    """Whether a dispatch mode or a transform of `torch.func` sees what runs now."""
    return bool(_C._len_torch_dispatch_stack()) or in_func_transform()


def outside_transforms() -> AbstractContextManager[Any]:
    if not is_transformed():
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(dispatch_modes_off())
    stack.enter_context(temporarily_clear_interpreter_stack())
    return stack


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Whether it is written in terms of other operators."""
    return operator.has_kernel_for_dispatch_key(_C.DispatchKey.CompositeImplicitAutograd)


def grouped_product_operator() -> Any:
    """The experts' product, with each group of rows by its own matrix."""
    return torch.ops.aten._grouped_mm.default


@functools.cache
def costly_operators() -> frozenset[Any]:
    """Matrix products and fused attention. Not `bmm`, whose result in plain attention is the length squared."""
    aten: Any = torch.ops.aten
    kinds = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
    attentions = (getattr(aten, f"_scaled_dot_product_{kind}").default for kind in kinds)
    return frozenset((aten.mm.default, aten.addmm.default, grouped_product_operator(), *attentions))


def varlen_operator() -> Any:
    import torch.nn.attention.varlen

    return torch.ops.torch_attn._varlen_attn.default


def cast_operator() -> Any:
    """What `Tensor.to` and autocast come down to."""
    return torch.ops.aten._to_copy.default


def keep_in_order(operator: T) -> T:
    """The compiler neither drops the calls of this custom operator nor reorders them."""
    operator.register_effect(EffectType.ORDERED)  # type: ignore[attr-defined]
    return operator


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code runs eagerly. Importing the compiler is slow, and without it nothing is compiled."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield


def compile_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


@contextmanager
def compiler_settings(lenient: bool = False) -> Iterator[None]:
    """Compiled code notices a new hook, serves `retain_graph`, and fails before it runs if its backward pass would.

    If `lenient`, a piece that fails to compile runs eagerly.
    """
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # its advice is for us, not our users
    with (
        dynamo.patch(skip_nnmodule_hook_guards=False, skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        dynamo.patch(suppress_errors=lenient),
        dynamo.patch(recompile_limit=32),  # blocks of one class may differ, in a window or in what is frozen
        functorch.patch(donated_buffer=False, force_non_lazy_backward_lowering=True),
        # What a product reads is made again from what is kept anyway: a norm's output, and the gate times `up`.
        functorch.patch(ban_recompute_materialized_backward=False),
    ):
        yield


# Autograd

backward_id: Callable[[], int] = _C._current_graph_task_id  # of the pass under way on this thread, or -1
will_run: Callable[[Any], bool] = _C._will_engine_execute_node  # a node, in the backward pass under way


def in_backward() -> bool:
    return backward_id() != -1


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def function_of(node: Any) -> Any:
    """The `autograd.Function` of a node in a graph, or None."""
    return getattr(node, "_forward_cls", None)


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pair."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def allows_saved_tensors_hooks() -> bool:
    return _C._autograd._saved_tensors_hooks_is_enabled()


# Process groups


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def start_all_gather(group: Any, whole: Tensor, own: Tensor) -> Any:
    """The public function has another name in each release that we support, and so has the next."""
    return group._allgather_base(whole, own)


def start_reduce_scatter(group: Any, own: Tensor, whole: Tensor) -> Any:
    return group._reduce_scatter_base(own, whole)
