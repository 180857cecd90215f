"""Calibration data, in whatever form a user has it, as calls of the model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import DataError, ShardwiseError
from shardwise.materialize.adapters import unwrapped
from shardwise.materialize.conversion import is_transformers_model
from shardwise.torch_internals import tensors_in, tree_map_only

MOST_TOKENS = 1 << 22  # so that an endless generator is refused
_MASKS = ("attention_mask", "decoder_attention_mask")
_FORMS = "Give batches that the model can be called with: tensors of token ids, dictionaries or tuples."


@dataclass(frozen=True, eq=False)
class InputBatch:
    label: str  # what messages call it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Tensor | None = None  # what each position is to predict, or -100; None: the next token

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def _main(self) -> Tensor:
        named = [value for name, value in self.kwargs.items() if "mask" not in name and "label" not in name]
        return tensors_in((self.args, named, self.kwargs))[0]

    @property
    def ids(self) -> Tensor | None:
        first = self.kwargs.get("input_ids", self._main)
        return first if isinstance(first, Tensor) and first.dtype in (torch.int64, torch.int32) else None

    @property
    def tokens(self) -> int:
        """Without padding. Where the input is no text, its vectors."""
        if (ids := self.ids) is not None:
            mask = self.real(ids.shape, _MASKS[:1])
            return ids.numel() if mask is None else int(mask.sum())
        shape = self._main.shape[:-1]
        return shape.numel() if (mask := self.real(shape)) is None else int(mask.sum())

    def real(self, shape: torch.Size, names: Sequence[str] = _MASKS) -> Tensor | None:
        """Which positions of this shape are no padding, flattened. None if no mask fits."""
        given = (mask for name in names if isinstance(mask := self.kwargs.get(name), Tensor) and mask.dim() == 2)
        masks = [mask.flatten() != 0 for mask in given if shape in (mask.shape, (mask.numel(),))]
        return torch.stack(masks).all(0) if masks else None

    def shortened(self, length: int) -> "InputBatch | None":
        """The start of the first row. None unless it is longer, and of token ids alone."""
        ids = self.kwargs.get("input_ids")
        if not isinstance(ids, Tensor) or len(self.tensors) > 1 or ids.dim() != 2 or ids.shape[1] <= length:
            return None
        return InputBatch(self.label, self.args, self.kwargs | {"input_ids": ids[:1, :length]})

    def through(self, model: nn.Module) -> Any:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (self.args, self.kwargs))  # a model may write into them
        try:
            return model(*args, **kwargs)
        except (ShardwiseError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise DataError(f"The model fails on {self.label} ({type(error).__name__}: {error}). {_FORMS}") from error


def read_batches(model: nn.Module, data: Any, what: str, device: torch.device) -> list[InputBatch]:
    """Reads `data` once. `what` is the argument's name."""
    if isinstance(data, Tensor | Mapping):
        data = [data]
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise DataError(f"{what}= is a {type(data).__name__}. {_FORMS} Text has to be tokenized first.")
    model, batches, positions = unwrapped(model), [], 0
    for index, item in enumerate(data):
        batch = _as_batch(model, item, f"batch {index} of {what}=", device)
        if (positions := positions + max(1, batch.tokens)) > MOST_TOKENS:
            raise DataError(f"{what}= has more than {MOST_TOKENS:,} tokens, or no end. Ten thousand are often enough.")
        parts = _in_rows(batch, device) if is_transformers_model(model) else [batch]
        batches += [part for part in parts if part.tokens]
    return batches


def _as_batch(model: Any, item: Any, label: str, device: torch.device) -> InputBatch:
    item = _as_tensor(item)
    if isinstance(item, Mapping):
        args, kwargs = (), {name: _as_tensor(value) for name, value in item.items()}
    else:
        args, kwargs = _named(model, tuple(item) if isinstance(item, tuple | list) else (item,))
    labels = None
    if is_transformers_model(model):
        labels, kwargs = _next_labels(kwargs), _for_transformers(model, kwargs, label)
    parts = args, kwargs, labels
    batch = InputBatch(label, *tree_map_only(Tensor, lambda each: each.detach().to(device, copy=True), parts))
    if not batch.tensors:
        raise DataError(f"There is no tensor in {label}, a {type(item).__name__}. {_FORMS} Text has to be tokenized.")
    masks = [value for name, value in batch.kwargs.items() if "mask" in name]  # an additive one holds -inf
    for tensor in batch.tensors:
        if not any(tensor is mask for mask in masks) and not tensor.isfinite().all():
            raise DataError(f"There is NaN or infinity in {label}. Leave that batch out.")
    return batch


def _as_tensor(value: Any) -> Any:
    """Of an array, or of the lists of numbers that a tokenizer gives."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    is_numbers = first is not value and isinstance(first, int | float)
    if is_numbers or (hasattr(value, "__array_interface__") and value.dtype.kind in "biuf"):
        try:
            return torch.tensor(value)
        except (TypeError, ValueError) as error:
            raise DataError(f"A batch's lists make no tensor ({error}). Pad them, or give a row at a time.") from None
    return value


def _named(model: nn.Module, values: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the forward pass has no place for is dropped, as the targets of a TensorDataset are."""
    params = list(inspect.signature(model.forward).parameters.values())
    if any(param.kind in (param.VAR_POSITIONAL, param.POSITIONAL_ONLY) for param in params):
        return values, {}
    names = [param.name for param in params if param.kind is param.POSITIONAL_OR_KEYWORD]
    if not is_transformers_model(model):
        return values[:1], dict(zip(names[1:], values[1:], strict=False))
    if names[:1] == ["input_ids"] and len(values) == 2:  # GPT-2 has its cache in the second place
        names = ["input_ids", "attention_mask"]
    return (), dict(zip(names, values, strict=False))


def _next_labels(kwargs: dict[str, Any]) -> Tensor | None:
    """From `labels` or `shift_labels`, as a causal model's loss in transformers takes them."""
    ids, labels = kwargs.get("input_ids"), kwargs.get("shift_labels", kwargs.get("labels"))
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.shape == labels.shape and ids.dim()):
        return None
    labels = torch.atleast_2d(labels.long())
    return labels if "shift_labels" in kwargs else nn.functional.pad(labels[..., 1:], (0, 1), value=-100)


def _for_transformers(model: Any, kwargs: dict[str, Any], label: str) -> dict[str, Any]:
    if isinstance(ids := kwargs.get("input_ids"), Tensor):
        if ids.is_floating_point() or ids.dim() not in (1, 2, 3):
            raise DataError(
                f"The token ids in {label} are {ids.dtype} {list(ids.shape)}. Give integers [rows, length]."
            )
        kwargs["input_ids"] = ids.long()
        if ids.dim() == 1:
            kwargs = tree_map_only(Tensor, lambda each: each[None], kwargs)
    if isinstance(mask := kwargs.get("attention_mask"), Tensor) and mask.dim() == 2 and mask.gt(1).any():
        raise DataError(f"The attention mask in {label} has values above 1. If they are labels, leave them out.")
    accepted = inspect.signature(model.forward).parameters
    kwargs.pop("shift_labels", None)
    if not model.config.is_encoder_decoder or "decoder_input_ids" in kwargs:
        kwargs.pop("labels", None)  # a loss would only take time and memory
    elif "labels" not in kwargs and "input_ids" in kwargs:
        kwargs["decoder_input_ids"], kwargs["decoder_attention_mask"] = kwargs["input_ids"], mask
    # A cache would grow each time that a block is run again.
    return kwargs | ({"use_cache": False} if "use_cache" in accepted or model.can_generate() else {})


def _in_rows(batch: InputBatch, device: torch.device) -> Iterator[InputBatch]:
    """Large batches in parts, since their logits would take more memory than the model."""
    ids = batch.ids
    if ids is None or not ids.numel() or any(each.shape[:1] != ids.shape[:1] for each in batch.tensors):
        yield batch
        return
    step = max(1, (512 if device.type == "cpu" else 2048) // ids[0].numel())
    for start in range(0, len(ids), step):
        rows = itemgetter(slice(start, start + step))
        yield InputBatch(batch.label, *tree_map_only(Tensor, rows, (batch.args, batch.kwargs, batch.labels)))


def spread(batches: Sequence[InputBatch], tokens: int) -> list[InputBatch]:
    """Batches from all over the list, with about that many tokens."""
    count = max(1, min(len(batches), round(len(batches) * tokens / sum(batch.tokens for batch in batches))))
    return [batches[(2 * index + 1) * len(batches) // (2 * count)] for index in range(count)]
