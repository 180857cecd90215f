"""What we rely on in each private name of torch. After an upgrade of torch, a failure here says where to look."""

import ast
import ctypes
import gc
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from shardwise import torch_internals as it
from tests.support.ranks import run_ranks

aten = torch.ops.aten


class Recording(it.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_):
        raise LookupError


class Refusing(TorchFunctionMode):
    def __torch_function__(self, *_):
        raise LookupError


class Empty(torch.Tensor):
    __torch_function__ = it.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, *_):
        return func


def test_each_name_has_a_test():
    body = ast.parse(inspect.getsource(it)).body
    assigned = [
        node for statement in body if isinstance(statement, ast.Assign | ast.AnnAssign) for node in ast.walk(statement)
    ]
    defined = {node.id for node in assigned if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    defined |= {node.name for node in body if isinstance(node, ast.FunctionDef)}
    assert defined - {"T", "_C"} - set(re.findall(r"\bit\.(\w+)", Path(__file__).read_text())) == set()


def test_trees():
    tree = {"a": [1, (2.0, "b")]}
    assert it.tree_leaves(tree) == [1, 2.0, "b"]
    assert it.tree_map(str, tree) == {"a": ["1", ("2.0", "b")]}
    assert it.tree_map_only(float, str, tree) == {"a": [1, ("2.0", "b")]}


def test_fake_tensors_have_shapes_and_no_values():
    with it.FakeTensorMode():
        product = torch.empty(10**6, 3) @ torch.empty(3, 10**6)
        with pytest.raises(it.DataDependentOutputException):
            product.sum().item()
    assert product.shape == (10**6, 10**6)


def test_the_mode_of_a_device():
    with torch.device("cpu"), torch.device("meta"):
        assert it.default_device() == torch.device("meta")
    assert it.default_device() is None


def test_the_functions_behind_public_ones(monkeypatch):
    seen = []
    monkeypatch.setattr(nn.init, it.trunc_normal_.__name__, lambda tensor, *_, **__: seen.append(tensor))
    monkeypatch.setattr(nn.Module, it.SAVING_METHOD, lambda module, *_: seen.append(module))
    nn.init.trunc_normal_(tensor := torch.ones(1))
    (module := nn.ReLU()).state_dict()
    assert seen == [tensor, module]


def test_operators_on_lists():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([-2.0])]
    it.foreach_mul_(tensors, 2.0)
    assert [norm.item() for norm in it.foreach_norm(tensors)] == [10, 4]


@pytest.mark.parametrize(("fused", "plain"), [(it.fused_adam_, torch.optim.Adam), (it.fused_adamw_, torch.optim.AdamW)])
def test_fused_adam(fused, plain):
    weight, grad, first, second = torch.randn(5), torch.randn(5), torch.zeros(5), torch.zeros(5)
    expected = nn.Parameter(weight.clone())
    expected.grad = grad.clone()
    plain([expected], lr=0.1, weight_decay=0.5).step()
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.5, "eps": 1e-8}
    fused([weight], [grad], [first], [second], [], [torch.tensor(1.0)], amsgrad=False, maximize=False, **options)
    torch.testing.assert_close(weight, expected.detach())


def test_an_assertion_on_the_device():
    it.assert_async(torch.tensor(True))
    with pytest.raises(RuntimeError):
        it.assert_async(torch.tensor(False))


def test_the_native_library_loads():
    assert ctypes.CDLL(it.NATIVE_LIBRARY).PyInit__C


def test_a_modules_tables_are_its_own():
    module, value = nn.BatchNorm1d(2), torch.ones(2)
    module.register_buffer("scratch", value, persistent=False)
    it.parameters_of(module)["weight"] = it.buffers_of(module)["running_mean"] = value
    it.children_of(module)["inner"] = inner = nn.ReLU()
    assert module.weight is module.running_mean is value
    assert list(module.children()) == [inner]
    assert [it.is_persistent(module, name) for name in ("running_var", "scratch")] == [True, False]


def test_hooks_are_listed():
    module, (first, second) = nn.Linear(1, 1), (lambda *_: None, lambda *_: None)
    optimizer = torch.optim.SGD(module.parameters())
    module.register_forward_pre_hook(first), module.register_forward_hook(second)
    module.register_full_backward_pre_hook(first), module.register_full_backward_hook(second)
    optimizer.register_step_pre_hook(first), optimizer.register_step_post_hook(second)
    assert it.forward_hooks(module) == it.backward_hooks(module) == it.step_hooks(optimizer) == [first, second]
    with (
        nn.modules.module.register_module_forward_pre_hook(first),
        nn.modules.module.register_module_forward_hook(second),
    ):
        assert it.forward_hooks(None) == [first, second]
    module.register_state_dict_post_hook(first)
    assert it.state_dict_hooks(module) == [first]


def test_versions_count_edits():
    tensor = torch.ones(2)
    before = it.version_of(tensor)
    tensor[:1].zero_()
    assert it.version_of(tensor) > before
    with torch.inference_mode():
        assert it.version_of(torch.ones(2).zero_()) == 0


def test_storages_are_told_apart_and_their_users_counted():
    tensor = torch.ones(4)
    storage = tensor.untyped_storage()
    assert it.storage_users(storage) == 2
    view = tensor[2:]
    assert it.storage_users(storage) == 3
    assert it.storage_address(view) == it.storage_address(tensor) != it.storage_address(tensor.clone())
    assert it.storage_address(tensor.to_sparse()) == 0


def test_a_graph_is_a_user_of_a_tensor():
    weight = nn.Parameter(torch.ones(2))
    loss = weight.square()
    assert it.tensor_users(weight) > 1
    del loss
    gc.collect()
    assert it.tensor_users(weight) == 1


def test_a_tensor_gets_other_contents_and_keeps_its_hooks():
    weight, seen = nn.Parameter(torch.ones(2)), []
    weight.note = "kept"
    weight.register_hook(seen.append), weight.register_post_accumulate_grad_hook(seen.append)
    assert list(it.grad_hooks(weight).values()) == list(it.accumulation_hooks(weight).values()) == [seen.append]
    it.refill(weight, torch.zeros(3, requires_grad=True))
    weight.sum().backward()
    assert [each.tolist() for each in seen] == [[1, 1, 1], [0, 0, 0]]
    assert it.can_assign_data(weight, torch.ones(1))
    assert not it.can_assign_data(weight, torch.ones(1, device="meta"))
    it.swap_contents(weight, torch.ones(1, device="meta"))
    assert (type(weight), weight.note, weight.is_meta) == (nn.Parameter, "kept", True)


def test_subclasses_with_and_without_data():
    loud = it.make_subclass(Loud, torch.ones(2), True)
    with pytest.raises(LookupError):
        loud.sum()
    with it.plain_subclasses():
        assert (loud.tolist(), loud.requires_grad) == ([1, 1], True)
    empty = it.make_wrapper(Empty, (2, 3), (1, 2), 0, dtype=torch.half)
    assert (empty.shape, empty.stride(), empty.dtype) == ((2, 3), (1, 2), torch.half)
    it.forbid_data_ptr(empty)
    with pytest.raises(RuntimeError):
        empty.data_ptr()


def test_torch_function_goes_off_and_on_again():
    with Refusing(), it.torch_function_off():
        one = torch.ones(1)
        with it.torch_function_on(), pytest.raises(LookupError):
            one.sum()


def test_dispatch_modes_are_seen_and_left():
    one = torch.ones(1)
    assert not it.is_transformed()
    with Recording() as mode:
        assert (it.dispatch_modes(), it.is_transformed()) == ([mode], True)
        for way_out in it.torch_dispatch_off, it.dispatch_modes_off, it.outside_transforms:
            with way_out():
                one.neg()
        one.half()
    assert mode.seen == [it.cast_operator()]


def test_the_experts_product_is_one_operator():
    rows, experts = torch.ones(4, 8, dtype=torch.bfloat16), torch.ones(2, 8, 8, dtype=torch.bfloat16)
    ends = torch.tensor([1, 4], dtype=torch.int32)
    with Recording() as mode:
        nn.functional.grouped_mm(rows, experts, offs=ends)
    assert mode.seen == [it.grouped_product_operator()]


def test_transforms_are_seen_and_left():
    seen = []

    def look(x):
        with it.outside_transforms():
            seen.append(it.is_transformed())
        seen.append(it.is_transformed())
        return x.sum()

    torch.func.grad(look)(torch.ones(1))
    assert seen == [False, True]
    with forward_ad.dual_level():
        assert it.in_forward_ad()
    assert not it.in_forward_ad()


def test_autocast_goes_off():
    with torch.autocast("cpu"), it.autocast_off():
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_seen():
    traced = torch.jit.trace(lambda x: x + int(it.is_tracing()), torch.zeros(1), check_trace=False)
    assert (traced(torch.zeros(1)).item(), it.is_tracing()) == (1, False)


def test_operators_describe_themselves():
    assert [it.schema_of(each).is_mutable for each in (aten.add_.Tensor, aten.add.Tensor)] == [True, False]
    assert [it.is_composite(each) for each in (aten.linear.default, aten.mm.default)] == [True, False]


def test_an_ordered_operator_stays_in_a_compiled_graph():
    calls = []

    @it.keep_in_order
    @torch.library.custom_op("shardwise_tests::note", mutates_args=())
    def note(x: torch.Tensor, mark: int) -> torch.Tensor:
        calls.append(mark)
        return x.clone()

    note.register_fake(lambda x, mark: torch.empty_like(x))
    compiled = torch.compile(
        lambda x: [note(x, 1), note(x, 2), note(x, 1)][2] + torch.compiler.is_compiling(), backend="aot_eager"
    )
    assert (compiled(torch.zeros(1)).item(), calls) == (1, [1, 2, 1])
    with it.uncompiled():
        assert compiled(torch.zeros(1)).item() == 0


def test_a_backward_pass_is_seen_from_inside():
    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: x.clone())

    weight, seen = nn.Parameter(torch.ones(1)), []
    used, unused = Same.apply(weight), weight.neg()
    loss = used.sum()

    def look(_):
        seen.append((it.backward_id(), it.in_backward(), it.will_run(used.grad_fn), it.will_run(unused.grad_fn)))
        it.after_backward(lambda: seen.append(weight.grad.item()))

    loss.register_hook(look)
    loss.backward(retain_graph=True), loss.backward()
    assert seen == [(seen[0][0], True, True, False), 1, (seen[0][0] + 1, True, True, False), 2]
    assert (it.backward_id(), it.function_of(used.grad_fn), it.function_of(unused.grad_fn)) == (-1, Same, None)


def test_the_hooks_for_saved_tensors_are_seen():
    assert (it.saved_tensors_hooks(), it.allows_saved_tensors_hooks()) == (None, True)
    with torch.autograd.graph.saved_tensors_hooks(str, int):
        assert it.saved_tensors_hooks() == (str, int)
    with torch.autograd.graph.disable_saved_tensors_hooks("off"):
        assert not it.allows_saved_tensors_hooks()


def through_the_default_group():
    rank, whole, own = dist.get_rank(), torch.zeros(2), torch.zeros(1)
    it.default_store().set(f"internals/{rank}", str(rank))
    it.start_all_gather(dist.group.WORLD, whole, torch.tensor([rank + 1.0])).wait()
    it.start_reduce_scatter(dist.group.WORLD, own, whole).wait()
    return it.default_store().get(f"internals/{1 - rank}"), whole.tolist(), own.item()


def test_process_groups():
    assert run_ranks(2, through_the_default_group) == [(b"1", [1, 2], 2), (b"0", [1, 2], 4)]


@pytest.mark.filterwarnings("error")
def test_a_scheduler_leaves_step_as_it_is_and_can_be_told_of_an_update():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not it.has_own_step(optimizer)
    it.note_step(optimizer)
    scheduler.step()
    optimizer.step = lambda: None
    assert it.has_own_step(optimizer)


def test_a_compiled_function_is_known():
    def double(value):
        return 2 * value

    assert (it.is_compiled(double), it.is_compiled(torch.compile(double, backend="eager"))) == (False, True)


def test_tensors_are_found_in_a_tree():
    assert it.tensors_in({"a": [1, (tensor := torch.ones(1))]}) == [tensor]


def test_batched_copies():
    targets, rows = [torch.zeros(2), torch.zeros(1)], torch.empty(2, 3)
    it.foreach_copy_(targets, [torch.ones(2), torch.ones(1)])
    it.foreach_add_(targets, [torch.ones(2), torch.zeros(1)])
    it.chunk_cat([torch.tensor([1, 2, 3]).bfloat16(), targets[0].bfloat16()], 0, 2, out=rows)
    assert (targets[1].item(), rows.tolist()) == (1, [[1, 2, 2], [3, 0, 2]])


def test_the_cpus_attention_and_the_operators_behind_attention():
    inputs = [torch.randn(1, 2, 5, 4, requires_grad=True) for _ in range(3)]
    with Recording() as mode:
        expected = nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    assert it.costly_operators().intersection(mode.seen) == {it.cpu_attention}
    with torch.no_grad():
        output, sums = it.cpu_attention(*inputs, 0.0, True)
        grads = it.cpu_attention_backward(torch.ones_like(output), *inputs, output, sums, 0.0, True)
    torch.testing.assert_close((output, *grads), (expected, *torch.autograd.grad(expected.sum(), inputs)))
    assert "window_size" in str(it.schema_of(it.varlen_operator()))


def test_a_transform_is_told_from_a_dispatch_mode():
    seen = []
    torch.func.grad(lambda x: seen.append(it.in_func_transform()) or x.sum())(torch.ones(1))
    with Recording():
        assert [*seen, it.in_func_transform()] == [True, False]


def test_hooks_can_stop_being_called_always():
    module, seen = nn.Linear(1, 1), []
    module.register_forward_hook(lambda *_: seen.append(1), always_call=True)
    with it.without_always_call([module]), pytest.raises(RuntimeError):
        module(torch.ones(2))
    with pytest.raises(RuntimeError):
        module(torch.ones(2))
    assert seen == [1]


def test_some_hooks_can_be_left_out_for_a_while():
    module, seen = nn.Linear(1, 1), []
    module.register_forward_pre_hook(kept := lambda *_: seen.append("kept"))
    module.register_forward_hook(lambda *_: seen.append("other"))
    with it.only_forward_hooks([module], lambda hook: hook is kept):
        module(torch.ones(1))
    module(torch.ones(1))
    assert seen == ["kept", "kept", "other"]


def test_the_compiler_is_set_up_and_its_errors_are_known():
    module, x = nn.Sequential(nn.Linear(1, 1)), torch.ones(1)
    compiled = torch.compile(lambda x: module(x), backend="aot_eager", fullgraph=True)
    with it.compiler_settings():
        compiled(x)
        module[0].register_forward_hook(lambda *_: print(end=""))
        with pytest.raises(it.compile_errors()):
            compiled(x)
    assert all(each(x) is not None for each in it.DESCRIBING_METHODS)


def test_a_grouped_product_is_one_operator():
    with Recording() as recording:
        nn.functional.grouped_mm(torch.ones(3, 4), torch.ones(2, 4, 4), offs=torch.tensor([1, 3], dtype=torch.int32))
    assert recording.seen[-1] is it.GROUPED_MM
