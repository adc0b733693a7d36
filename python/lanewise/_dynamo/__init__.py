"""The torch.compile backend."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from lanewise._compat import aot_autograd, make_boxed_func, on_backend_init, pytree
from lanewise._dynamo import experts_loop, history, tracing
from lanewise._dynamo.graph import CompiledGraph
from lanewise._inspect.method import Method
from lanewise._library import Error
from lanewise._runtime import Options, check_options


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and means nothing here."""
    options = dict(options or {})
    packs = options.pop("pack_weights", None)
    if packs not in (None, False, True):
        raise Error(f"pack_weights is True or False, not {packs!r}")
    check_options(options)
    title = name or "forward"
    experts_loop.warn_if_traced()
    if _needs_gradients(module):
        warnings.warn(
            "This call needs gradients, so it runs in PyTorch rather than in Lanewise. "
            "For inference, call the model under torch.no_grad().",
            stacklevel=2,
        )
        return _WithGradients(module, title).run
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(_WithGradients(graph, title).run),
        inference_compiler=lambda graph, _: CompiledGraph(
            graph, title, options, packs=packs is None or bool(packs)
        ),
    )
    with tracing.whole_operators(module.graph):
        compiled: Callable[..., Any] = compiler(module, inputs)
    return compiled


on_backend_init(backend, tracing.TorchLayers(backend).install)


class _WithGradients:
    """A graph that PyTorch runs."""

    def __init__(self, module: fx.GraphModule, name: str) -> None:
        self._forward = module.forward
        self._name = name
        self._callers = history.Callers(self)

    def run(self, *arguments: Any) -> Any:
        self._callers.note(self)
        return self._forward(*arguments)

    def method(self) -> Method:
        note = "It ran in PyTorch, because it needed gradients. Call it under torch.no_grad()."
        return Method(self._name, [], [], note)


def _needs_gradients(module: fx.GraphModule) -> bool:
    results = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    tracked = [r for r in pytree.tree_leaves(results) if isinstance(r, torch.Tensor)]
    return any(tensor.grad_fn is not None for tensor in tracked)
