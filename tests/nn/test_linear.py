"""torch's own linear is the oracle."""

import gc
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor, func
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.nn import Linear, linear

with_and_without_bias = pytest.mark.parametrize("bias", [True, False])


def operands(batch: tuple[int, ...], bias: bool = True, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    shapes = [(*batch, 5), (3, 5), (3,)][: 2 + bias]
    return tuple(torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for shape in shapes)


def gradients(output: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    upstream = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(output, [tensor for tensor in inputs if tensor.requires_grad], upstream)


def assert_as_torch(run: Callable[[Callable[..., Tensor]], Any]) -> None:
    torch.testing.assert_close(run(linear), run(functional.linear))


def assert_value_and_gradients(*inputs: Tensor) -> None:
    assert_as_torch(lambda layer: (layer(*inputs), gradients(layer(*inputs), inputs)))


@with_and_without_bias
@pytest.mark.parametrize("batch", [(), (4,), (2, 4), (2, 1, 4), (0,), (2, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_any_input_rank(batch: tuple[int, ...], bias: bool, dtype: torch.dtype) -> None:
    assert_value_and_gradients(*operands(batch, bias, dtype))


def test_strided_inputs_and_unusual_operands() -> None:
    input, weight, bias = operands((2, 4))
    assert_value_and_gradients(input.transpose(0, 1), weight, bias)
    assert_value_and_gradients(input, weight[0])
    assert_value_and_gradients(input, weight, bias[0])


@pytest.mark.parametrize("frozen", [(0,), (1,), (2,), (0, 1), (1, 2)])
def test_frozen_operands(frozen: tuple[int, ...]) -> None:
    inputs = operands((4,))
    for index in frozen:
        inputs[index].requires_grad_(False)
    assert_value_and_gradients(*inputs)


@with_and_without_bias
@pytest.mark.parametrize("batch", [(), (4,), (2, 4)])
def test_the_output_can_be_changed_in_place(batch: tuple[int, ...], bias: bool) -> None:
    inputs = operands(batch, bias)
    assert_as_torch(lambda layer: gradients(layer(*inputs).relu_(), inputs))


@with_and_without_bias
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("forward", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backward", [None, torch.bfloat16])
def test_backward_has_the_forwards_autocast(bias: bool, dtype: torch.dtype, forward: Any, backward: Any) -> None:
    inputs = operands((2, 4), bias, dtype)
    with torch.autocast("cpu", dtype=forward, enabled=forward is not None):
        ours, theirs = linear(*inputs), functional.linear(*inputs)
    with torch.autocast("cpu", dtype=backward, enabled=backward is not None):
        our_gradients = gradients(ours, inputs)
    torch.testing.assert_close((ours, our_gradients), (theirs, gradients(theirs, inputs)))


def test_mixed_dtypes_are_an_error_without_autocast() -> None:
    input, weight = operands((4,), bias=False)
    with pytest.raises(RuntimeError, match="same dtype"):
        linear(input.bfloat16(), weight)


class WatchCopies(TorchDispatchMode):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.copies = weight, []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._to_copy.default and args[0] is self.weight:
            self.copies.append(StorageWeakRef(result.untyped_storage()))
        return result


@pytest.mark.parametrize(("layer", "kept"), [(linear, False), (functional.linear, True)])
def test_no_cast_weight_outlives_the_call(layer: Callable[..., Tensor], kept: bool) -> None:
    input, weight, bias = operands((4,))
    with torch.autocast("cpu"), WatchCopies(weight) as watch:
        output = layer(input, weight, bias)
        gc.collect()
        assert [not copy.expired() for copy in watch.copies] == [kept]
    assert output.requires_grad


def test_the_weight_is_saved_as_given_and_only_through_hooks() -> None:
    input, weight, bias = operands((4,))
    gathered, saved = weight.clone(), []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor is gathered)
        return weight.detach() if tensor is gathered else tensor

    with torch.autocast("cpu"):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = linear(input, gathered, bias)
        expected = functional.linear(input, weight, bias)
    storage, gathered = StorageWeakRef(gathered.untyped_storage()), None
    assert saved == [False, True]
    assert storage.expired()
    torch.testing.assert_close(gradients(output, (input, weight)), gradients(expected, (input, weight)))


@with_and_without_bias
@pytest.mark.parametrize("batch", [(), (2, 2)])
def test_first_and_second_derivatives_numerically(batch: tuple[int, ...], bias: bool) -> None:
    inputs = operands(batch, bias, torch.float64)
    assert torch.autograd.gradcheck(linear, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(linear, inputs, check_fwd_over_rev=True)


@with_and_without_bias
def test_function_transforms(bias: bool) -> None:
    inputs = input, weight, *rest = tuple(tensor.detach() for tensor in operands((2, 4), bias))
    every, per_sample = tuple(range(len(inputs))), (0, None, None)[: len(inputs)]
    ensemble = [torch.stack([tensor, 2 * tensor]) for tensor in inputs[1:]]

    def loss(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args: layer(*args).sin().sum()

    assert_as_torch(lambda layer: func.grad(loss(layer), every)(*inputs))
    assert_as_torch(lambda layer: func.vmap(func.grad(loss(layer), every), per_sample)(*inputs))
    assert_as_torch(lambda layer: func.vmap(lambda *args: layer(input, *args))(*ensemble))
    assert_as_torch(lambda layer: func.grad(lambda w: func.vmap(layer, per_sample)(input, w, *rest).sum())(weight))
    assert_as_torch(lambda layer: func.jvp(layer, inputs, tuple(tensor.cos() for tensor in inputs)))
    assert_as_torch(lambda layer: func.jvp(lambda w: layer(input, w, *rest), (weight,), (weight.cos(),)))
    assert_as_torch(lambda layer: func.jvp(func.vmap(lambda x: layer(x, weight, *rest)), (input,), (input.cos(),)))
    assert_as_torch(lambda layer: func.hessian(loss(layer), 1)(*inputs))
    assert_as_torch(lambda layer: func.jacfwd(func.jacfwd(loss(layer), 0), 1)(*inputs))


def test_per_sample_gradients_under_autocast() -> None:
    input, weight = (tensor.detach() for tensor in operands((2, 4), bias=False))
    with torch.autocast("cpu"):
        assert_as_torch(lambda layer: func.vmap(func.grad(lambda x, w: layer(x, w).sum(), 1), (0, None))(input, weight))


def test_it_compiles_into_one_graph() -> None:
    inputs = operands((2, 4))
    compiled = torch.compile(linear, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(compiled(*inputs), inputs), gradients(functional.linear(*inputs), inputs))


@with_and_without_bias
def test_the_module_stands_in_for_torchs(bias: bool) -> None:
    ours, theirs = Linear(5, 3, bias=bias), torch.nn.Linear(5, 3, bias=bias)
    ours.load_state_dict(theirs.state_dict())
    input = torch.randn(4, 5)
    torch.testing.assert_close(ours(input), theirs(input))
    assert ours.to("meta")(input.to("meta")).shape == (4, 3)
