"""`OnDevice`: build a model in a chosen dtype on a chosen device, usually meta.

It takes two modes. A function mode knows whether the caller named a dtype or a device, but never sees
`torch.Tensor(n, m)`. A dispatch mode sees that, and every operator that has to be recorded.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwise.errors import ConfigError
from shardwise.materialize.recording.recorder import Recorder, call_recorded, callers, values_of
from shardwise.materialize.recording.replay import default_dtype, is_dense_meta, is_recorded
from shardwise.materialize.recording.watch import watch_modules
from shardwise.torch_internals import default_device, schema_of, tree_leaves, tree_map_only

aten = torch.ops.aten
_FLOATING = {
    *(torch.bartlett_window, torch.blackman_window, torch.empty, torch.empty_permuted, torch.empty_strided),
    *(torch.eye, torch.fft.fftfreq, torch.fft.rfftfreq, torch.hamming_window, torch.hann_window, torch.kaiser_window),
    *(torch.linspace, torch.logspace, torch.ones, torch.rand, torch.randn, torch.scalar_tensor, torch.zeros),
}
_FLOATING_IF_GIVEN_A_FLOAT = {torch.arange, torch.full}
_FROM_DATA = {torch.as_tensor, torch.asarray, torch.tensor}
_LIKE = {
    *(torch.empty_like, torch.full_like, torch.ones_like, torch.rand_like, torch.randint_like, torch.randn_like),
    torch.zeros_like,
}
_FACTORIES = _FLOATING | _FLOATING_IF_GIVEN_A_FLOAT | _FROM_DATA | _LIKE | {torch.normal, torch.randperm}
_thread = threading.local()  # torch's modes belong to a thread too


class OnDevice:
    """Within the block, new tensors go to `device` and floating ones take `dtype`, unless the call names its own.

    On the meta device a model takes no memory, and how its constructor fills each tensor is recorded, so that
    `initialize` can give every rank its own shards. With `dtype=None` the default dtype stays in force.

        with OnDevice(torch.bfloat16):
            model = AutoModelForCausalLM.from_config(config)
    """

    def __init__(self, dtype: torch.dtype | None, device: str | int | torch.device = "meta", enabled: bool = True):
        self.dtype, self.device, self.enabled = dtype, device, enabled
        self._blocks: list[AbstractContextManager[None]] = []
        if not enabled:
            return
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ConfigError(f"OnDevice needs a floating dtype such as torch.bfloat16, not {dtype!r}.")
        try:
            torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f'OnDevice needs a device such as "meta", "cpu" or "cuda:0", not {device!r}.') from error

    def __enter__(self) -> Self:
        self._blocks.append(_block(self.dtype, torch.device(self.device)) if self.enabled else nullcontext())
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._blocks.pop().__exit__(*failure)


class _Build:
    """What the modes share, from entering a thread's outermost block until leaving it."""

    def __init__(self) -> None:
        self.dtype: torch.dtype | None = None  # the innermost block's
        self.in_function = False
        self.made: WeakSet[torch.UntypedStorage] = WeakSet()
        self.made_meta = False
        self.initialized: list[nn.Module] = []


@contextmanager
def _block(dtype: torch.dtype | None, device: torch.device) -> Iterator[None]:
    build = getattr(_thread, "build", None)
    with _outermost() if build is None else nullcontext(build) as build:
        outer, build.dtype = build.dtype, dtype
        try:
            # Torch's own context places the rarer factories, and tells `torch.get_default_device()`.
            with device, _Functions(build, device):
                yield
        finally:
            build.dtype = outer


@contextmanager
def _outermost() -> Iterator[_Build]:
    build = _thread.build = _Build()
    try:
        with _Operators(build):
            yield build
    finally:
        _thread.build = None
        # These modules have no values yet. Marked, they would make `to_empty()` and `init_weights()` leave garbage.
        for module in (module for model in build.initialized for module in model.modules()):
            vars(module).pop("_is_hf_initialized", None)
        if build.made_meta:
            watch_modules()


class _Functions(TorchFunctionMode):
    def __init__(self, build: _Build, device: torch.device) -> None:
        super().__init__()
        self.build, self.device = build, device

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self.build.in_function:  # an inner block has seen to it
            return func(*args, **(kwargs or {}))
        self.build.in_function = True
        try:
            if func in _FACTORIES:
                return self._make(func, args, dict(kwargs or {}))
            return call_recorded(func, args, kwargs or {})
        finally:
            self.build.in_function = False

    def _make(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        given = [*args, *kwargs.values()]
        dtype, device = self.build.dtype, self.device
        if kwargs.get("out") is not None:
            dtype, device = None, kwargs["out"].device
        elif (caller := next(callers())).f_globals is vars(nn.init):  # scratch space for filling a tensor
            on_meta = getattr(caller.f_locals.get("tensor"), "is_meta", False)  # torch 2.11's `sparse_` goes on there
            dtype, device = None, args[0].device if func in _LIKE else torch.device("meta" if on_meta else "cpu")
        elif func in _LIKE:
            template = args[0] if args else kwargs["input"]
            if (
                template.layout != torch.strided
                or is_recorded(template)
                or template.untyped_storage() in self.build.made
            ):
                return func(*args, **kwargs)  # its dtype and device are ours, or were asked for
            dtype = dtype if template.is_floating_point() else None
        elif func in _FROM_DATA:
            return self._from_data(func, args, kwargs)
        elif func in _FLOATING_IF_GIVEN_A_FLOAT:
            dtype = dtype if any(isinstance(value, float) for value in given) else None
        elif func is torch.randperm or any(isinstance(value, complex) for value in given):
            dtype = None
        if func is torch.normal and any(isinstance(value, torch.Tensor) for value in given):
            return func(*args, **kwargs)
        if kwargs.get("device") is None:
            kwargs["device"] = device
        if kwargs.get("dtype") is None and dtype is not None:
            kwargs["dtype"] = dtype
        return func(*args, **kwargs)

    def _from_data(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        data = args[0] if args else kwargs.pop("obj" if func is torch.asarray else "data")
        if isinstance(data, torch.Tensor):
            return func(data, *args[1:], **kwargs)
        is_probe = self.device.type == "meta" and isinstance(data, list) and not data
        if is_probe and (model := _asking_whether_to_initialize()) is not None:
            self.build.initialized.append(model)
            return torch.empty(0, device="cpu")
        device, requires_grad = kwargs.pop("device", None), kwargs.pop("requires_grad", False)
        # Made on the CPU and then moved, because on meta the values would be dropped before anything saw them.
        data = tree_map_only(torch.Tensor, lambda t: values_of(t) if t.is_meta else t, data)
        made = func(data, *args[1:], **kwargs, device="cpu")
        has_dtype = len(args) > 1 or kwargs.get("dtype") is not None or hasattr(data, "shape")
        if made.is_floating_point() and not has_dtype and self.build.dtype not in (None, made.dtype):
            made = func(data, **{**kwargs, "dtype": self.build.dtype}, device="cpu")
        return made.to(self.device if device is None else device).requires_grad_(bool(requires_grad))


def _asking_whether_to_initialize() -> nn.Module | None:
    """The transformers model, if any, that is probing the default device with an empty tensor.

    It skips `_init_weights` on meta. Told "cpu", it runs it when a real build does, before any edit of the user's.
    """
    for frame in callers():
        if frame.f_code.co_name == "init_weights" and frame.f_globals.get("__name__") == "transformers.modeling_utils":
            return frame.f_locals["self"]
    return None


class _Operators(Recorder):
    def __init__(self, build: _Build) -> None:
        super().__init__()
        self.build = build

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        build, default = self.build, torch.get_default_dtype()
        if not build.in_function and func is aten.empty.memory_format:  # torch.Tensor(n, m)
            kwargs = {**kwargs, **self._placement(kwargs.get("dtype"), kwargs.get("device"))}
        elif not build.in_function and func is aten.lift_fresh.default and args[0].untyped_storage().resizable():
            # torch.Tensor([...]), and not torch.from_numpy(), which must go on sharing the array's memory
            func, kwargs = aten._to_copy.default, self._placement(args[0].dtype, args[0].device)
        # `from_config` makes the config's dtype the default, which would round `torch.arange(n) / n` to 16 bits.
        with default_dtype(torch.float32) if build.dtype is not None and default.itemsize < 4 else nullcontext():
            result = super().run(func, args, kwargs)
        for output in tree_leaves(result):
            if is_dense_meta(output):
                build.made_meta = True
            elif isinstance(output, torch.Tensor) and output.layout == torch.strided and _is_new(func):
                build.made.add(output.untyped_storage())
        return result

    def _placement(self, dtype: torch.dtype | None, device: torch.device | None) -> dict[str, Any]:
        """Here the defaults have been filled in already, so whatever equals a default is taken for one."""
        if self.build.dtype is not None and dtype in (None, torch.get_default_dtype()):
            dtype = self.build.dtype
        if device is None or device.type == "cpu":
            device = default_device() or device
        return {"dtype": dtype, "device": device}


def _is_new(func: Any) -> bool:
    return func is aten.lift_fresh.default or all(result.alias_info is None for result in schema_of(func).returns)
