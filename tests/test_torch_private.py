"""One test for each private torch API, so that an upgrade which changes one fails here first."""

import ast
import contextvars
import importlib.util
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero
from fzero import torch_private
from fzero.training.params.guarded import Guarded, guarded
from fzero.training.params.placeholder import Placeholder, Source
from tests.support.launcher import launch


def test_each_function_has_a_test():
    functions = re.findall(r"^(?:def )?([a-z]\w+)[(:]", Path(torch_private.__file__).read_text(), re.MULTILINE)
    assert len(functions) > 10
    assert [name for name in functions if f"torch_private.{name}" not in Path(__file__).read_text()] == []


def test_no_other_file_reaches_into_torch():
    sources = [path for path in Path(fzero.__file__).parent.rglob("*.py") if path.name != "torch_private.py"]
    uses = {use for path in sources for use in re.findall(r"\btorch(?:\.[a-z]\w*)*\._[A-Za-z]\w*", path.read_text())}
    assert uses == {"torch._dynamo"}  # only imported, to save each worker the time


def test_the_compilers_modules_exist():
    assert all(importlib.util.find_spec(name) for name in torch_private.COMPILER_MODULES)


def test_a_tensor_without_storage_sees_each_operator():
    class Spy(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            written = torch_private.written_arguments(func, args, kwargs or {})
            seen.append((func.__name__, [type(argument) for argument in written]))
            return written[0] if written else torch.zeros(())

    seen, like = [], torch.empty(4, 6, device="meta")[1:, ::2]
    spy = torch_private.tensor_without_storage(Spy, like, torch.device("cpu"))
    assert (spy.shape, spy.stride(), spy.storage_offset(), spy.device.type) == ((3, 3), (6, 2), 6, "cpu")
    spy.sum(), spy.neg_(), torch.neg(torch.ones(3, 3), out=spy)
    assert seen == [("sum.default", []), ("neg_.default", [Spy]), ("neg.out", [Spy])]


def test_keeping_versions():
    x = torch.zeros(2)
    with torch_private.keeping_versions([x]):
        x.add_(1)
    assert torch_private.version(x) == 0 and x.tolist() == [1, 1]


def test_in_checkpoint():
    seen = [torch_private.in_checkpoint()]
    with torch.autograd.graph.save_on_cpu():
        seen.append(torch_private.in_checkpoint())

    def f(x):
        seen.append(torch_private.in_checkpoint())
        return x.sin()

    checkpoint(f, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    assert seen == [False, False, True, True]  # the last is the recomputation


def test_copy_on_write():
    original = torch.zeros(3)
    first, second = torch_private.copy_on_write(original), torch_private.copy_on_write(original)
    assert torch._C._data_address(first) == torch._C._data_address(original)
    first.add_(1), original.add_(2)
    assert [x[0].item() for x in (second, first, original)] == [0, 1, 2]


def test_version_and_hooks():
    x = torch.zeros(2, requires_grad=True)
    assert (torch_private.version(x), torch_private.has_hooks(x)) == (0, False)
    x.detach()[0].add_(1), x.register_hook(print)
    assert (torch_private.version(x), torch_private.has_hooks(x)) == (1, True)


def test_what_is_running():
    def look(x):
        seen.append((torch_private.in_transform(), torch_private.in_dual_level()))
        return x

    seen = []
    look(None), torch.func.vmap(look)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        look(None)
    assert seen == [(False, False), (True, False), (False, True)]


def test_backward_accumulates():
    seen, x = [], torch.ones((), requires_grad=True)
    (y := x + 1).register_hook(lambda grad: seen.append(torch_private.backward_accumulates()))
    torch.autograd.grad(y * 2, x)
    (y * 2).backward()
    assert seen == [False, True]


def test_plain_operations():
    def f(x):
        with torch.autocast("cpu"), torch_private.plain_operations():
            made.append(torch.ones(2, 2, dtype=torch.float32) @ leaf)
        return x

    made, leaf = [], torch.ones(2, 2, dtype=torch.float32, requires_grad=True)
    torch.func.grad(f)(torch.ones(()))
    torch.inference_mode()(f)(None)
    assert [(x.dtype, x.requires_grad, x.is_inference()) for x in made] == [(torch.float32, False, False)] * 2
    assert torch.func.debug_unwrap(made[0]) is made[0]


def test_node_numbers():
    before = torch.ones(1, requires_grad=True).sin()
    number = torch_private.next_node_number()
    assert torch_private.node_number(before.grad_fn) < number == torch_private.node_number(before.sin().grad_fn)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x / 2

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad


@pytest.mark.parametrize("f", [Square.apply, lambda x: torch.tensor(1.0) * (x**2 / 2)])
def test_a_saved_tensor_can_be_swapped_once(f):
    x = torch.tensor(3.0, requires_grad=True)
    node = (y := f(x)).grad_fn
    while not (
        slots := [slot for slot in torch_private.saved_tensors([node]) if slot.data is not None and slot.data == 3]
    ):
        node = next(following for following, _ in node.next_functions if following is not None)
    assert slots[0].unpack_hook is None
    slots[0].register_hooks(lambda saved: "packed", lambda packed: torch.tensor(7.0))
    assert [slot.data for slot in torch_private.saved_tensors([node]) if slot.unpack_hook] == ["packed"]
    assert torch.autograd.grad(y, x)[0] == 7


def test_the_slots_of_a_list_of_tensors_are_found():
    x, indices = torch.ones(2, 2, requires_grad=True), torch.tensor([0])
    slots = torch_private.saved_tensors([(y := x[indices, indices]).grad_fn])
    assert [slot.data.tolist() for slot in slots] == [[0], [0]] and y == 1


def test_storage_number():
    x = torch.ones(4)
    assert torch_private.storage_number(x) == torch_private.storage_number(x[2:].detach())
    assert torch_private.storage_number(x) != torch_private.storage_number(torch_private.copy_on_write(x))


def test_is_unreferenced():
    leaf = torch.ones(2, requires_grad=True)
    assert torch_private.is_unreferenced(leaf)
    result = 2 * leaf
    assert not torch_private.is_unreferenced(leaf)
    del result
    assert torch_private.is_unreferenced(leaf)


def test_a_leaf_becomes_another_tensor_and_keeps_its_attributes_and_hooks():
    source = type("Empty", (Source,), {})()
    leaf, seen = Placeholder(source, 0, torch.ones(2), torch.device("cpu")).requires_grad_(), []
    leaf.scale = 3
    leaf.register_hook(lambda grad: 5 * grad)
    leaf.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.tolist()))
    torch_private.become(leaf, guarded(torch.tensor([1.0, 2.0])))
    (leaf * leaf).sum().backward()
    assert type(leaf) is Guarded and leaf.scale == 3 and seen == [[10, 20]]


def test_versions():
    assert torch_private.versions([torch.ones(1), torch.ones(1).add_(1)]) == [0, 1]


def test_an_accumulation_hook_runs_beside_the_users_until_it_is_cleared():
    leaf, seen = torch.ones((), requires_grad=True), []
    hooks = torch_private.set_accumulation_hook(leaf, lambda x: seen.append(x.grad.item()))
    leaf.register_post_accumulate_grad_hook(lambda x: seen.append("the user's"))
    (2 * leaf).backward()
    hooks.clear()
    (2 * leaf).backward()
    assert seen == [2, "the user's"]


def test_a_leafs_node():
    node = (2 * (leaf := torch.ones((), requires_grad=True))).grad_fn.next_functions[0][0]
    assert type(node) is torch_private.LEAF_NODE and node.variable is leaf


def test_has_composable_checkpoint():
    from torch.distributed._composable import checkpoint

    assert torch_private.has_composable_checkpoint(checkpoint(nn.Linear(1, 1)))
    assert not torch_private.has_composable_checkpoint(nn.Linear(1, 1))


def test_parameter_table():
    torch_private.parameter_table(module := nn.Linear(1, 1))["weight"] = weight = torch.ones(1, 1)
    assert module.weight is weight


def test_a_buffer_table_sees_assignments():
    torch_private.set_buffer_table(module := nn.BatchNorm1d(1), table := {})
    module.running_mean = mean = torch.ones(1)
    assert table["running_mean"] is mean and module.running_var is table["running_var"]


def test_forward_attributes():
    (module := nn.Identity()).register_load_state_dict_pre_hook(print)
    assert [name for name, value in torch_private.forward_attributes(module).items() if value != vars(module)[name]]


def test_detached_as():
    kind, x = type("Kind", (torch.Tensor,), {}), torch.tensor([3.0, 4.0], requires_grad=True)
    twin = torch_private.detached_as(kind, x)
    assert (type(twin), twin.requires_grad, twin._is_view(), twin.data_ptr()) == (kind, False, False, x.data_ptr())


def test_a_dispatch_mode_sees_each_operator():
    class Doubling(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) * 2

    with Doubling():
        doubled = torch.ones(())
    assert doubled == 2


def test_uncompiled():
    inner = torch_private.uncompiled(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: inner(x + 2 * torch.compiler.is_compiling()), backend="eager")(torch.zeros(())) == 2


def test_foreach():
    first, second = torch_private.foreach("add")([torch.ones(1), torch.ones(2)], 2)
    assert (first.tolist(), second.tolist()) == ([3], [3, 3])
    torch_private.foreach("copy_")([first, second], [torch.zeros(1), -torch.ones(2)])
    assert [norm.item() for norm in torch_private.foreach("norm")([first, second], 1)] == [0, 2]


def test_the_compilers_settings_come_back_and_leave_nothing_behind():
    config, variables = torch._dynamo.config, set()
    for _ in range(3):
        with torch_private.guarding_module_hooks(), torch_private.compiling_for_subclasses():
            assert config.skip_nnmodule_hook_guards is False
        variables.add(len(contextvars.copy_context()))
    assert config.skip_nnmodule_hook_guards is True and len(variables) == 1


def test_guarding_module_hooks():
    plain, hooked = nn.Sequential(nn.Identity()), nn.Sequential(nn.Identity())
    hooked[0].register_forward_hook(lambda module, args, result: 2 * result)
    with torch_private.guarding_module_hooks():
        call = torch.compile(lambda module, x: module(x) + 1, backend="eager")
        assert [call(module, torch.ones(())) for module in (plain, hooked)] == [2, 3]


def test_compiling_for_subclasses():
    class Bare(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

    with torch_private.compiling_for_subclasses():
        square = torch.compile(lambda x: x @ x, backend="aot_eager")
        assert square(torch_private.detached_as(Bare, torch.full((1, 1), 3.0))) == 9


def test_prefer_oldest_compilation():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        number = torch.tensor(len(graphs))
        return lambda *args: (number,)

    torch_private.prefer_oldest_compilation()
    which = torch.compile(lambda x: x.sum(), backend=backend)
    assert [which(torch.ones(length)) for length in (2, 3, 2)] == [1, 2, 1]


def test_allowing_requires_grad():
    def f(x):
        return x.clone().requires_grad_() * 2

    with torch_private.allowing_requires_grad():
        assert torch.func.jvp(f, (torch.ones(()),), (torch.ones(()),)) == (2, 2)
    with pytest.raises(RuntimeError, match="requires_grad_"):
        torch.func.jvp(f, (torch.ones(()),), (torch.ones(()),))


def test_is_stateless():
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    x = torch.ones(2, 2, requires_grad=True)
    results = x.T, x.float(), x[1:], x.sin(), Custom.apply(x)
    assert [torch_private.is_stateless(y.grad_fn) for y in results] == [True, True, True, False, False]


def test_named_arguments():
    named = torch_private.named_arguments(torch.ops.aten.slice.Tensor, ["x", 1], {"end": 5})
    assert named == {"self": "x", "dim": 1, "start": None, "end": 5, "step": 1}


def test_same_storage_size():
    whole = torch.empty(6, device="meta")
    assert [torch_private.same_storage_size(whole[:2], torch.empty(n)) for n in (6, 2)] == [True, False]


def test_a_path_without_activation_wrappers_is_the_name_in_the_state_dict():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

    module = nn.Sequential(offload_wrapper(checkpoint_wrapper(nn.Linear(2, 2))))
    paths = [path for path, _ in module.named_parameters()]
    assert list(map(torch_private.without_activation_wrappers, paths)) == list(module.state_dict()) != paths


def test_share_memory_sees_the_first_write_to_a_lazy_copy():
    tensor = torch.ones(3)
    lazy = torch_private.copy_on_write(tensor)
    assert torch_private.share_memory(tensor, lazy) and torch_private.share_memory(tensor, lazy)
    tensor.data.add_(1)
    assert not torch_private.share_memory(tensor, lazy)


def test_is_transformed():
    seen = []
    torch.func.grad(lambda x: seen.append(torch_private.is_transformed(x)) or x)(torch.ones(()))
    assert seen == [True] and not torch_private.is_transformed(torch.ones(()))


def test_the_wrapped_module_of_each_of_torchs_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

    layer = nn.Linear(2, 2)
    for wrap in checkpoint_wrapper, offload_wrapper, nn.DataParallel, lambda m: torch.compile(m, backend="eager"):
        assert torch_private.wrapped_module(wrap(layer)) is layer
    assert torch_private.wrapped_module(nn.Sequential(layer)) is None


def test_a_view_knows_its_base_and_a_module_its_tables():
    model = nn.Sequential(norm := nn.BatchNorm1d(2))
    assert torch_private.base_of(norm.weight[:1]) is norm.weight and torch_private.base_of(norm.weight * 1) is None
    assert torch_private.module_table(model) == {"0": norm}
    assert torch_private.buffer_table(norm)["running_mean"] is norm.running_mean


@pytest.mark.parametrize("call", [lambda y, x: y.backward(), lambda y, x: torch.autograd.grad(y, x)])
def test_a_function_mode_can_stay_on_in_backward(call):
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            if func not in torch_private.BACKWARD_CALLS:
                return func(*args, **kwargs or {})
            with self:
                return torch_private.without_overrides(func)(*args, **kwargs or {})

    seen, x = [], torch.ones((), requires_grad=True)
    y = x * 2
    y.register_hook(torch.neg)
    with Spy():
        call(y, x)
        with torch_private.plain_operations():
            torch.sin(x)
        torch_private.without_function_modes(torch.sin)(x)
    assert torch.neg in seen and torch.sin not in seen


@pytest.mark.long
def test_the_compiler_traces_a_function_mode_and_never_compiles_it_alone():
    class Mode(torch.overrides.TorchFunctionMode):
        @torch_private.only_inlined
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    class Weight(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x @ x + x

    graphs, w = [], torch_private.detached_as(Weight, torch.full((2, 2), 3.0))
    with Mode():
        result = torch.compile(lambda x: eager(x.sin().to(w.dtype) * 0 + w.T), backend=backend)(torch.ones(2, 2))
    assert result.tolist() == [[21, 21], [21, 21]] and len(graphs) == 1


def test_a_composable_checkpoint_survives_a_copy_of_the_attributes():
    from torch.distributed._composable import checkpoint

    layer, calls = nn.Linear(2, 2), []
    layer.register_forward_pre_hook(lambda module, args: calls.append(module))
    twin = object.__new__(nn.Linear)
    vars(twin).update(torch_private.forward_attributes(checkpoint(layer)))
    torch_private.restore_composable_checkpoint(twin)
    twin(torch.ones(2)).sum().backward()
    assert calls == [twin, twin] and checkpoint.state(twin) is not checkpoint.state(layer)


def test_a_modules_hooks_and_non_persistent_buffers():
    module = nn.Module()
    module.kept, module.table = nn.Buffer(torch.ones(1)), nn.Buffer(torch.ones(1), persistent=False)
    assert torch_private.non_persistent_buffers(module) == {"table"}
    kinds = "forward_pre", "forward", "full_backward_pre", "full_backward"
    handles = [getattr(module, f"register_{kind}_hook")(print) for kind in kinds]
    assert torch_private.hook_ids(module) == tuple(handle.id for handle in handles)


def test_what_a_node_has_saved_and_the_shape_of_its_input():
    def cross_entropy(logits):
        return torch.nn.functional.cross_entropy(logits, torch.tensor([0, -100, 1]))

    logits = torch.randn(3, 2, requires_grad=True)
    node = cross_entropy(logits).grad_fn
    assert [torch_private.saved_by(node, name) for name in ("total_weight", "reduction", "other")] == [2, 1, None]
    assert torch_private.input_shape(node) == (3, 2)

    node = torch.utils.checkpoint.checkpoint(cross_entropy, logits, use_reentrant=False).grad_fn
    assert [torch_private.saved_by(node, "total_weight", unpack=unpack) for unpack in (False, True)] == [None, 2]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x], lambda box: box.pop()):
        loss = cross_entropy(logits)
    assert torch_private.saved_by(loss.grad_fn, "total_weight", unpack=True) is None
    loss.backward()


def test_a_tensor_without_storage_has_no_address():
    class Bare(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(func is torch_private.to_copy)

    bare = torch_private.tensor_without_storage(Bare, torch.empty((), device="meta"), torch.device("cpu"))
    assert bare.to(torch.bool)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        bare.data_ptr()


def test_assigning_a_subclass_as_data_is_seen():
    """placeholder.py has called torch_private.before_assigning_data, which a process can do once."""
    source = SimpleNamespace(name=lambda position: "w")
    with pytest.raises(fzero.UsageError, match="w is sharded here"):
        torch.ones(()).data = Placeholder(source, 0, torch.ones(()), torch.device("cpu"))


def test_an_autocast_block_is_seen_where_autocast_is_off():
    assert not torch_private.in_autocast_block()
    with torch.autocast("cpu"), torch_private.plain_operations():
        assert torch_private.in_autocast_block() and not torch.is_autocast_enabled("cpu")


def test_the_gradient_of_sgn_gets_memory():
    (grad,) = torch.autograd.grad((x := torch.ones(3, requires_grad=True)).sgn().sum(), x)
    real = torch_private.with_memory(grad)
    assert (grad.data_ptr(), real.data_ptr() > 0, real.tolist()) == (0, True, [0, 0, 0])
    assert torch_private.with_memory(real) is real


def test_a_process_group_made_by_hand():
    group = dist.ProcessGroup(store := dist.HashStore(), 0, 1)
    torch_private.set_gloo_backend(group, dist.ProcessGroupGloo(store, 0, 1))
    dist.all_to_all_single(arrived := torch.zeros(2), torch.ones(2), group=group)
    assert arrived.tolist() == [1, 1]
    assert all(hasattr(group, name) for name in torch_private.FLAT_COLLECTIVES)


def test_the_nccl_backend_has_the_methods_that_group_its_calls():
    """A build without CUDA has no NCCL backend to call, but its type stubs describe one."""
    stubs = ast.parse((Path(torch.__file__).parent / "_C/_distributed_c10d.pyi").read_text())
    [backend] = [node for node in stubs.body if getattr(node, "name", "") == "ProcessGroupNCCL"]
    for name in ("_group_start", "_group_end"):
        assert f"backend.{name}()" in inspect.getsource(torch_private.one_nccl_call)
        assert name in [getattr(node, "name", "") for node in backend.body]
        assert not dist.is_nccl_available() or hasattr(dist.ProcessGroupNCCL, name)


def test_a_hook_runs_before_a_functional_collective():
    def program(number):
        import torch.distributed._functional_collectives as funcol

        dist.init_process_group("gloo")
        seen = []
        library = torch_private.before_functional_collectives(lambda name, x: seen.append((name, x.tolist())))  # noqa: F841
        return funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait().tolist(), seen

    assert launch(program, 2) == [([2], [("all_reduce", [1])])] * 2


def test_saved_tensor_hooks_can_be_turned_off_for_a_while():
    packed, x = [], torch.ones(2, requires_grad=True)
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: x):
        with torch_private.without_saved_tensor_hooks() as had_hooks:
            assert had_hooks and torch.func.grad(torch.sum)(x).tolist() == [1, 1]
        x.sin()
    with torch_private.without_saved_tensor_hooks() as had_hooks:
        assert not had_hooks and len(packed) == 1


def test_a_persistent_mode_alone_sees_plain_operations():
    class Spy(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((type(self), func, getattr(self, "is_plain", None)))
            return func(*args, **kwargs)

    class Persistent(torch_private.PersistentMode):
        __torch_dispatch__ = Spy.__torch_dispatch__

    seen, x = [], torch.ones(2)
    with Persistent(), Spy():
        with torch_private.plain_operations():
            torch_private.copy_on_write(x)
        with torch_private.no_dispatch():
            x.sin()
        x.cos()
    cos = torch.ops.aten.cos.default
    assert seen == [(Persistent, torch_private.lazy_clone, True), (Spy, cos, None), (Persistent, cos, False)]


def test_fake_tensors_have_shapes_unless_those_depend_on_values():
    mode = torch_private.fake_tensor_mode()
    x = torch_private.fake_on_cpu(mode, torch.empty(10**9, 2, device="meta"))
    with mode:
        assert (x.T @ x).shape == (2, 2) and x.is_cpu and not torch_private.has_own_storage(x)
        with pytest.raises(torch_private.DEPENDS_ON_VALUES):
            x.nonzero()


def test_a_storage_at_an_address_can_be_read_and_not_written():
    owner = torch.arange(4, dtype=torch.uint8)
    x = torch.empty(0, dtype=torch.uint8).set_(torch_private.storage_at(owner.data_ptr(), 4))
    torch_private.forbid_writing(x)
    assert x.sum() == 6 and torch_private.has_own_storage(x)
    with pytest.raises(RuntimeError, match="data pointer"):
        x.zero_()


def test_a_composite_operator_is_replaced_for_a_while_on_one_thread():
    x = torch.ones(2)
    with torch_private.replacing_composites({"dropout": lambda x, p, train: x * p}), ThreadPoolExecutor() as pool:
        assert nn.Dropout(0.25).eval()(x).tolist() == [0.25] * 2
        assert pool.submit(nn.Dropout(0.25).eval(), x).result().tolist() == [1] * 2
    assert nn.Dropout(0.25).eval()(x).tolist() == [1] * 2


@pytest.mark.parametrize(("kernel", "node"), [("flash", "Flash"), ("efficient", "Efficient"), ("math", "View")])
def test_each_kernel_of_attention_can_be_called(kernel, node):
    x = torch.empty(1, 2, 3, 8, dtype=torch.float32, device="meta", requires_grad=True)
    result = torch_private.attention(x, x, x, None, 0.1, True, None, kernel)
    assert result.shape == x.shape and node in result.grad_fn.name()
