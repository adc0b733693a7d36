"""Runs a module through one of Lanewise's routes, and compares it with eager PyTorch."""

import contextlib
import copy
import json
import multiprocessing
import re
import threading
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils import _pytree as pytree

import lanewise
from lanewise._runtime import Context, Model

# "compile" is by far the quickest. "edge" is to_edge().to_backend(), which sees Core ATen.
ROUTES = ("compile", "executorch", "edge")


def require_simd():
    if Context("").describe()["kernels"] == "scalar":
        pytest.skip("this CPU runs none of Lanewise's SIMD kernels")


class Fn(torch.nn.Module):
    """A function as a module. Keyword arguments become its attributes, and follow its inputs."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        self.names = list(attributes)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.function(*inputs, *(getattr(self, name) for name in self.names))


@dataclass
class Lowered:
    """Calling it gives a flat list of outputs."""

    run: object
    describe: object
    delegate_calls: int = 1
    host_operators: list = field(default_factory=list)
    program: object = None  # ExecuTorch's program manager, or the compiled callable

    def __call__(self, *inputs):
        return pytree.tree_leaves(self.run(*inputs))

    @property
    def nodes(self):
        """Each has a name, op, engine, kernel, reason and step, and may be fused."""
        return self.describe()

    @property
    def steps(self):
        """The nodes that start a step which does arithmetic."""
        return [node for node in self.nodes if not node.fused and node.engine != "view"]

    def assert_ran(self, op, engine=None, kernel=""):
        """Some node is `op` (or "unary" for "unary.gelu"), and all such ran as said."""
        if engine == "simd":
            require_simd()
        nodes = [node for node in self.nodes if op in (node.op, node.op.partition(".")[0])]
        assert nodes, f"no {op} among {[node.op for node in self.nodes]}"
        for node in nodes:
            assert engine in (None, node.engine) and kernel in node.kernel, node


def export(module, inputs, dynamic_shapes=None):
    """`dynamic_shapes` has an entry for each input, also for a function or an Fn."""
    if not isinstance(module, torch.nn.Module):
        module = Fn(module)
    if isinstance(module, Fn) and isinstance(dynamic_shapes, tuple | list):
        dynamic_shapes = {"inputs": tuple(dynamic_shapes)}
    return torch.export.export(module.eval(), tuple(inputs), dynamic_shapes=dynamic_shapes)


def instructions(manager, method=0):
    """The count of delegate calls, and the names of the host's operators."""
    from executorch.exir.schema import DelegateCall, KernelCall

    plan = manager.executorch_program.execution_plan[method]
    calls = [step.instr_args for chain in plan.chains for step in chain.instructions]
    kernels = [plan.operators[call.op_index] for call in calls if isinstance(call, KernelCall)]
    return sum(isinstance(call, DelegateCall) for call in calls), [k.name for k in kernels]


def load(manager):
    from executorch.runtime import Runtime

    return Runtime.get().load_program(manager.buffer)


def lower(exported, route="compile", compile_config=None, **options):
    if str(options.get("engines")).startswith("simd"):
        require_simd()
    if route == "compile":
        compiled = lanewise.compile(exported, **options)
        return Lowered(compiled, compiled._call.model.nodes, program=compiled)

    from executorch.exir import to_edge, to_edge_transform_and_lower

    from lanewise._executorch.pte import read
    from lanewise.executorch import LanewisePartitioner

    partitioner = LanewisePartitioner(**options)
    if route == "edge":
        edge = to_edge(exported, compile_config=compile_config).to_backend(partitioner)
    else:
        edge = to_edge_transform_and_lower(
            exported, partitioner=[partitioner], compile_config=compile_config
        )
    manager = edge.to_executorch()
    program = load(manager)
    method = program.load_method("forward")

    def run(*inputs, _keep_alive=program):
        return method.execute(pytree.tree_leaves(inputs))

    def describe():
        delegates = read(manager.buffer)[0].delegates
        return [node for delegate in delegates for node in delegate.model({}).nodes()]

    return Lowered(run, describe, *instructions(manager), manager)


def kernels(source):
    """Counts the steps that do arithmetic, of a source that leaves nothing to the host."""
    methods = json.loads(lanewise.explain(source).to_json())["methods"]
    assert [left for method in methods for left in method["host_operators"]] == []
    nodes = [node for method in methods for node in method["nodes"] if node["engine"] != "view"]
    return Counter((node["op"], node["engine"], node["kernel"]) for node in nodes)


def fork_during(monkeypatch, stage, call, owner=Model):
    """The exit code of a child that makes the call while a thread's is at a method of owner."""
    method, arrived, forked = getattr(owner, stage), threading.Event(), threading.Event()

    def pause(*arguments):
        if not arrived.is_set():
            arrived.set()
            forked.wait()
        return method(*arguments)

    def child():
        torch.set_num_threads(1)  # OpenMP does not survive fork
        call()

    monkeypatch.setattr(owner, stage, pause)
    caller = threading.Thread(target=call)
    process = multiprocessing.get_context("fork").Process(target=child)
    caller.start()
    try:
        assert arrived.wait(60)
        process.start()
    finally:
        forked.set()
        caller.join()
    process.join(60)
    process.kill()
    return process.exitcode


def _cloned(inputs):
    return pytree.tree_map_only(torch.Tensor, torch.clone, tuple(inputs))


def check(
    module,
    *calls,
    route="compile",
    example=None,
    dynamic_shapes=None,
    rtol=None,
    atol=None,
    whole=True,
    **options,
):
    """Exports a module or function, and compares each call (a tuple of inputs) with eager.

    It exports with `example`, or the first call. Tolerances default to torch.testing's.
    """
    reference = copy.deepcopy(module)  # a call may change its buffers
    if isinstance(reference, torch.nn.Module):
        reference.eval()
    exported = export(module, _cloned(example or calls[0]), dynamic_shapes)
    lowered = lower(exported, route, **options)
    if whole:
        assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    for inputs in calls:
        with torch.no_grad():
            expected = pytree.tree_leaves(reference(*_cloned(inputs)))
        actual = lowered(*_cloned(inputs))
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    return lowered


def check_compiled(module, inputs, rtol=None, atol=None):
    """Compares a call by torch.compile with eager, and gives its kernels. None is the host's."""
    torch.compiler.reset()
    module = (module if isinstance(module, torch.nn.Module) else Fn(module)).eval()
    run = torch.compile(module, backend="lanewise", fullgraph=True)
    with torch.no_grad():
        expected = module(*inputs)
        torch.testing.assert_close(run(*inputs), expected, rtol=rtol, atol=atol, equal_nan=True)
    return kernels(run)


@contextlib.contextmanager
def refusal(route, words, capfd):
    """Expects a call to fail with these words, which ExecuTorch logs rather than raises."""
    with pytest.raises(RuntimeError) as failure:
        yield
    logged = "".join(re.findall(r"Lanewise: (.*)", capfd.readouterr().err))
    assert re.search(words, str(failure.value) if route == "compile" else logged)
