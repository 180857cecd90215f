"""Writing down what is done to meta tensors, and answering for them when their values are asked for."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.materialize.recording.replay import (
    MetaView,
    Step,
    advance,
    is_dense_meta,
    is_recorded,
    replay,
    steps_behind,
    unobserved,
)
from shardwise.torch_internals import (
    TorchDispatchMode,
    schema_of,
    tensors_in,
    torch_function_off,
    tree_leaves,
    tree_map,
    tree_map_only,
    trunc_normal_,
)

aten = torch.ops.aten
# These write their first argument without reading it.
_OVERWRITING = {
    *(aten.bernoulli_, aten.cauchy_, aten.copy_, aten.exponential_, aten.fill_, aten.geometric_, aten.log_normal_),
    *(aten.normal_, aten.random_, aten.uniform_, aten.zero_),
}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These ask `tensor.is_meta` and return at once, so that question is the only trace they leave.
_SILENT_INITIALIZERS = {
    inspect.unwrap(function).__code__: function
    for function in (trunc_normal_, nn.init.orthogonal_, nn.init.sparse_, nn.init.dirac_)
}
_GET_IS_META = torch.Tensor.is_meta.__get__  # type: ignore[attr-defined]
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class Recorder(TorchDispatchMode):
    """Adds every operator that makes or changes a meta tensor to that tensor's history."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch_function_off():
            return self.run(func, tuple(args), kwargs or {})

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, device = tensors_in((args, kwargs)), kwargs.get("device")
        if not any(tensor.is_meta for tensor in inputs) and (device is None or device.type != "meta"):
            return func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags or any(tensor.layout != torch.strided for tensor in inputs):
            return func(*args, **kwargs)
        written, replaced = _written(func, args, kwargs)
        if not all(tensor.is_meta for tensor in written):
            return _run_for_real(func, args, kwargs)
        # Real tensors may join in, as they could if the meta ones were real.
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta") if t.ndim else t, (args, kwargs))
        try:
            result = func(*meta_args, **meta_kwargs)
        except RuntimeError as error:
            needs_values = isinstance(error, NotImplementedError) or _NEEDS_VALUES.intersection(func.tags)
            if not needs_values or not any(map(is_recorded, inputs)):
                raise
            if written:  # what it writes has its shape already, so the work can wait for the replay
                result = written[0] if len(written) == 1 else tuple(written)
            else:
                real = _run_for_real(func, args, kwargs)
                to_meta = partial(self.run, aten._to_copy.default, kwargs={"device": torch.device("meta")})
                return real if device is not None else tree_map_only(torch.Tensor, lambda t: to_meta((t,)), real)
        old = {tensor.untyped_storage() for tensor in inputs}
        outputs = enumerate(tree_leaves(result))
        new = {
            index: output for index, output in outputs if is_dense_meta(output) and output.untyped_storage() not in old
        }
        if new or written:
            name = func.overloadpacket.__name__
            unread = [args[0]] if name.endswith("_like") or name.startswith("new_") else replaced
            random = torch.Tag.nondeterministic_seeded in func.tags
            _record(func, args, kwargs, new=new, written=written, unread=unread, random=random)
        return result


def call_recorded(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a torch function, seeing to those that handle a meta tensor without telling the `Recorder`."""
    if not args or not is_dense_meta(args[0]):
        return func(*args, **kwargs)
    tensor = args[0]
    if func == _GET_IS_META:
        _record_silent_initializer(tensor)
    elif func == _SET_DATA:
        args = (tensor, args[1].to("meta"))
    elif func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
        index = tuple(map(_real_index, args[1])) if isinstance(args[1], tuple) else _real_index(args[1])
        args = (tensor, index, *args[2:])
    elif func is torch.Tensor.new_tensor:
        device, dtype = kwargs.get("device") or "meta", kwargs.get("dtype") or tensor.dtype
        made = func(*args, **{**kwargs, "device": "cpu", "dtype": dtype, "requires_grad": False})
        return made.to(device).requires_grad_(kwargs.get("requires_grad", False))
    elif func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__) and is_recorded(tensor):
        args = (values_of(tensor), *args[1:])
    return func(*args, **kwargs)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor's values now, for a constructor that reads them (`torch.linspace(0, rate, depth).tolist()`)."""
    view = MetaView.of(tensor)
    steps = steps_behind(view)
    if steps is None or any(step.draws for step in steps):
        cause = "were not recorded" if steps is None else "are random, and are drawn only when the model is sharded"
        raise UsageError(
            f"Cannot read a meta tensor of shape {view.shape}: its values {cause}. Keep the computation in tensors "
            '(no .item(), bool() or .cpu()), or create that tensor with device="cpu".'
        )
    return replay(view, steps, {})


def callers() -> Iterator[FrameType]:
    """The nearest frames that are not modes passing a call on."""
    frame, left = inspect.currentframe(), 4
    while frame is not None and left:
        if frame.f_globals.get("__package__") != __package__ and frame.f_code.co_name != "__torch_function__":
            yield frame
            left -= 1
        frame = frame.f_back


def _real_index(index: Any) -> Any:
    """Torch turns a list of indices into a tensor on the indexed one's device, unseen; on meta that loses them."""
    if not isinstance(index, list | range | np.ndarray) or not len(index):
        return index
    plain = all(isinstance(leaf, int | range | np.integer | np.ndarray) for leaf in tree_leaves(index))
    return torch.as_tensor(index, device="cpu") if plain else index


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The arguments that an operator writes, and those among them that it does not also read."""
    written, replaced = [], []
    for position, formal in enumerate(schema_of(func).arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            tensors = tensors_in(args[position] if position < len(args) else kwargs.get(formal.name))
            written += tensors
            if formal.is_out or func.overloadpacket in _OVERWRITING:
                replaced += tensors
    return written, replaced


def _run_for_real(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda t: values_of(t) if t.is_meta else t, (args, kwargs))
    return func(*args, **kwargs)


def _record(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    new: dict[int, torch.Tensor],
    written: list[torch.Tensor],
    unread: list[torch.Tensor],
    random: bool,
) -> None:
    def frozen(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_meta or any(value is tensor for tensor in unread):
            return MetaView.of(value if value.is_meta else value.to("meta"))
        return value.detach().to("cpu", copy=True)

    reads = [MetaView.of(tensor) for tensor in tensors_in((args, kwargs)) if tensor.is_meta]
    ignored = [MetaView.of(tensor) for tensor in unread if tensor.is_meta]
    for view in ignored:
        reads.remove(view)  # once, as in `torch.mul(x, 2, out=x)` it is read as well
    results = {position: MetaView.of(tensor) for position, tensor in new.items()}
    changed = [MetaView.of(tensor) for tensor in written]
    replaces = {view.history for view in results.values()}
    replaces |= {view.history for view in changed if view in ignored and view.covers_storage}
    kept_args, kept_kwargs = tree_map(frozen, (args, kwargs))
    step = Step(function, kept_args, kept_kwargs, reads, results, replaces, torch.get_default_dtype(), random)
    for generator in tree_leaves((args, kwargs)):
        if isinstance(generator, torch.Generator) and generator.device.type == "cpu":
            step.draws, step.generator_state = False, generator.get_state()
            advance(generator, step)
    for history in {view.history for view in (*results.values(), *changed)}:
        history.steps.append(step)


def _record_silent_initializer(tensor: torch.Tensor) -> None:
    for frame in callers():
        function = _SILENT_INITIALIZERS.get(frame.f_code)
        if function is not None and frame.f_locals["tensor"] is tensor:
            names = frame.f_code.co_varnames[1 : frame.f_code.co_argcount]
            args = (function, tensor, *(frame.f_locals[name] for name in names))
            with unobserved():
                random = function is not nn.init.dirac_
                _record(_initialize, args, {}, new={}, written=[tensor], unread=[tensor], random=random)
            return


def _initialize(function: Callable[..., Any], tensor: torch.Tensor, *args: Any) -> None:
    wide = torch.promote_types(tensor.dtype, torch.float32)  # the CPU has no QR factorization in 16 bits
    tensor.copy_(function(torch.empty(tensor.shape, dtype=wide, device="cpu"), *args))
