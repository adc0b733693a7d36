"""What torch.export assumed about the inputs' sizes: their ranges, its guards and assertions."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lanewise._aten import assertions, expressions
from lanewise._aten.nodes import asserts_numbers, example, source_name
from lanewise._aten.recurrent import RECURRENT
from lanewise._aten.registry import operator_name
from lanewise._aten.symbols import expression_of
from lanewise._compat import ValueRanges, bound_sympy, detect_fake_mode, guards_code, int_oo, pytree

_LONGEST = 250  # of a condition in a message, which must leave room for the remedy
# Such as L['x']['key'].field.size()[0]. The group is what follows the variable.
_SOURCE = re.compile(r"""L\['\w+'\]((?:\[(?:'[^']*'|"[^"]*"|[^]]*)\]|\.\w+(?:\(\))?)*)""")


@dataclass(frozen=True)
class Assumptions:
    # Where these say nothing, torch's own bound on a symbol holds.
    least: Mapping[sympy.Symbol, int] = field(default_factory=dict)
    conditions: Mapping[sympy.Expr, str] = field(default_factory=dict)  # and the error of each

    def __or__(self, earlier: "Assumptions") -> "Assumptions":
        return Assumptions({**self.least, **earlier.least}, self.conditions | earlier.conditions)  # type: ignore[operator]

    def __deepcopy__(self, memo: object) -> "Assumptions":
        return self

    def unseen_by(self, groups: Iterable[Iterable[fx.Node]]) -> list[sympy.Expr]:
        """The conditions that none of the groups of values has all the sizes for."""
        seen = [set().union(*map(symbols_told_by, group)) for group in groups]
        return [c for c in self.conditions if not any(c.free_symbols <= known for known in seen)]


def symbols_told_by(node: fx.Node) -> set[sympy.Symbol]:
    """Those that follow from the node's value, being a * x + b of one of its sizes."""
    cores = (size.as_coeff_Add()[1].as_coeff_Mul()[1] for _, size in _sizes_of("", example(node)))
    return {core for core in cores if core.is_Symbol}


def shape_environment(exported: ExportedProgram) -> Any:
    mode = detect_fake_mode([example(node) for node in exported.graph.nodes])
    return mode and mode.shape_env


def assumptions_of(exported: ExportedProgram) -> Assumptions:
    """Call this on the program as it was exported, since tracing it again can lose guards."""
    environment = shape_environment(exported)
    if not environment or not (exported.range_constraints or guards_code(exported)):
        return Assumptions()
    names, leaves = _input_sizes(exported, environment)
    least = _least_sizes(exported, environment)
    conditions: dict[sympy.Expr, str] = {}
    for condition, text in (
        *_ranges(exported, least, names),
        *_written_guards(exported, environment, leaves),
        *_unwritten_guards(environment, names),
    ):
        text = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
        conditions.setdefault(
            condition,
            f"the program was exported on the condition that {text}. Pass shapes that meet it, "
            "or export again with an example of these shapes",
        )
    for node in filter(asserts_numbers, exported.graph.nodes):
        condition, text = assertions.condition_of(
            node, lambda argument: expressions.of_node(argument, lambda node: None)
        )
        if not free_unbacked_symbols(condition):
            text = _in_words(text, names)
            conditions.setdefault(condition, assertions.failure(source_name(node), text))
    known = set().union(*(size.free_symbols for size in names))
    varying = {c: text for c, text in conditions.items() if c.free_symbols}
    return Assumptions(least, {c: text for c, text in varying.items() if c.free_symbols <= known})


def warn_of_fixed_lengths(exported: ExportedProgram) -> None:
    """Export gives no sign that it has fixed a length which the user left to it."""
    for node in exported.graph.nodes:
        if operator_name(node.target) in RECURRENT:
            length = example(node.args[0]).shape[1 if node.args[-1] else 0]
            if any(code.endswith(f"] == {length}") for code in guards_code(exported)):
                warnings.warn(
                    f"Export fixed the sequence length of {source_name(node)} at {length}, so "
                    "other lengths will be refused. In a new process, export under torch.export."
                    "_patches.register_lstm_while_loop_decomposition() or its twin for a GRU. Or "
                    "use torch.compile.",
                    stacklevel=2,
                )


def warn_of_lost_guards(exported: ExportedProgram) -> None:
    """For an edge program. Only automatic dimensions have guards, and they start at 2 or more."""
    environment = shape_environment(exported)
    if not environment or environment.var_to_sources or environment.guards or guards_code(exported):
        return
    if any(
        size.is_Symbol and allowed.lower >= 2 and not free_unbacked_symbols(size)
        for size, allowed in exported.range_constraints.items()
    ):
        warnings.warn(
            "to_edge drops the guards of a program that was read from a file, so nothing checks "
            "what Dim.AUTO or Dim.DYNAMIC assumed. Lower with to_edge_transform_and_lower.",
            stacklevel=2,
        )


def _sizes_of(name: str, value: object) -> Iterator[tuple[str, sympy.Expr]]:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        for axis, dim in enumerate(value.shape):
            yield f"{name}.size()[{axis}]", expression_of(dim)
    elif isinstance(value, int | torch.SymInt):
        yield name, expression_of(value)


def _user_inputs(exported: ExportedProgram) -> list[object]:
    placeholders = exported.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, exported.graph_signature.input_specs, strict=True)
    return [example(node) for node, spec in specs if spec.kind == InputKind.USER_INPUT]


def _spellings(exported: ExportedProgram) -> Iterator[tuple[str, list[str]]]:
    """Each flattened argument's name, and the ways that a guard may spell it."""
    inputs = _user_inputs(exported)
    spec = exported.call_spec.in_spec
    if spec is None or spec.num_leaves != len(inputs):  # a part of a program
        yield from ((f"input {index}", []) for index in range(len(inputs)))
        return
    args, kwargs = spec.unflatten([torch.empty(0)] * len(inputs))
    signature = exported.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"args_{i}" for i in range(len(args))]
    values = dict(zip(names, args, strict=False)) | kwargs
    for index, (path, _) in enumerate(pytree.tree_leaves_with_path(values)):
        name, rest = pytree.keystr(path[:1])[2:-2], pytree.keystr(path[1:])
        spellings = [f"L['flat_args'][{index}]", f"L['{name}']{rest}"]
        stem, _, position = name.rpartition("_")
        if position.isdigit():
            spellings.append(f"L['{stem}'][{position}]{rest}")
        if name in kwargs:
            spellings.append(f"L[**]['{name}']{rest}")
        yield name + rest, spellings


def _input_sizes(
    exported: ExportedProgram, environment: Any
) -> tuple[dict[sympy.Expr, str], dict[str, tuple[str, sympy.Expr]]]:
    """The user's name for each size; and by each of a guard's spellings, that name and the size."""
    names: dict[sympy.Expr, str] = {}
    leaves: dict[str, tuple[str, sympy.Expr]] = {}
    for (name, spellings), value in zip(_spellings(exported), _user_inputs(exported), strict=True):
        for suffix, size in _sizes_of("", value):
            names.setdefault(size, name + suffix)
            leaves |= {spelling + suffix: (name + suffix, size) for spelling in spellings}
    # Until the program has been through a file, torch knows where each symbol came from.
    for symbol, sources in environment.var_to_sources.items():
        size = environment.replace(symbol)
        for source in sources if size in names else ():
            leaves.setdefault(source.name, (names[size], size))
    return names, leaves


def _in_words(text: str, names: Mapping[sympy.Expr, str]) -> str:
    for size in sorted((size for size in names if size.is_Symbol), key=lambda s: -len(str(s))):
        text = text.replace(str(size), names[size])
    return text


def _least_sizes(exported: ExportedProgram, environment: Any) -> dict[sympy.Symbol, int]:
    """Torch records a least size of 2 for Dim.AUTO and Dim.DYNAMIC, yet lets them be 0 or 1."""
    declared = {value.node.expr for value in _user_inputs(exported) if type(value) is torch.SymInt}
    for symbol, sources in environment.var_to_sources.items():
        if any(source.name in environment.source_name_to_debug_name for source in sources):
            declared.add(environment.replace(symbol))
    least = {}
    for size, allowed in exported.range_constraints.items():
        if size.is_Symbol and not free_unbacked_symbols(size) and allowed.lower != -int_oo:
            is_automatic = allowed.lower == 2 and size not in declared
            least[size] = 0 if is_automatic else int(allowed.lower)
    return least


def _ranges(
    exported: ExportedProgram, least: Mapping[sympy.Symbol, int], names: Mapping[sympy.Expr, str]
) -> Iterator[tuple[sympy.Expr, str]]:
    """A symbol carries its own range, but only into a graph that has it as a dimension."""
    for size, allowed in exported.range_constraints.items():
        if not (name := names.get(size)):
            continue
        # Of a dimension such as 2 * n, where no other is n, torch keeps the declared range here.
        is_derived = not size.is_Symbol and size.free_symbols.isdisjoint(names)
        low = allowed.lower if is_derived else least.get(size, 0)
        if low not in (-int_oo, 0) and (low != 1 or is_derived):
            yield expressions.call("LessThan", low, size), f"{name} >= {low}"
        if allowed.upper != int_oo and least.get(size, -1) < 0:
            yield expressions.call("LessThan", size, allowed.upper), f"{name} <= {allowed.upper}"


def _written_guards(
    exported: ExportedProgram, environment: Any, leaves: Mapping[str, tuple[str, sympy.Expr]]
) -> Iterator[tuple[sympy.Expr, str]]:
    """Unlike the shape environment, this text survives torch.export.save."""
    sizes = {f"_{index}_": size for index, (_, size) in enumerate(leaves.values())}
    words = {f"_{index}_": name for index, (name, _) in enumerate(leaves.values())}
    variables = dict(zip(leaves, sizes, strict=True))

    def variable(source: re.Match[str]) -> str:
        return variables.get(source[0]) or variables.get(f"L[**]{source[1]}", source[0])

    for code in dict.fromkeys(guards_code(exported)):
        if ".stride()" in code or ".storage_offset()" in code:  # no result depends on these
            continue
        tree = ast.parse(_SOURCE.sub(variable, code), mode="eval").body
        text = re.sub(r"\b_\d+_\b", lambda found: words[found[0]], ast.unparse(tree))
        try:
            condition = expressions.of_text(tree, sizes)
        except KeyError:
            used = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
            pinned = {words[name]: sizes[name] for name in used if name in sizes}
            outcome = f", so it accepts only the example's {', '.join(pinned)}" if pinned else ""
            warnings.warn(
                f"Lanewise cannot check the export's condition {text}{outcome}", stacklevel=2
            )
            for name, size in pinned.items():
                number = environment.optimization_hint(size)
                yield expressions.call("Equality", size, number), f"{name} == {number}"
            continue
        # Torch leaves these out for a named Dim, but not for the n behind a Dim such as 10 * n.
        is_of_derived = condition.free_symbols.isdisjoint(sizes.values())
        if not (is_of_derived and code.endswith((" != 0", " != 1", " >= 2"))):
            yield condition, text


def _unwritten_guards(
    environment: Any, names: Mapping[sympy.Expr, str]
) -> Iterator[tuple[sympy.Expr, str]]:
    """A program that was read from a file and traced again has its guards only here."""
    for guard in environment.guards:
        condition = environment.replace(guard.expr)
        if all(environment.var_to_sources.get(symbol) for symbol in condition.free_symbols):
            continue
        # That trace also asks whether sizes are 0 or 1, which the first never did.
        usual = dict.fromkeys(condition.free_symbols, ValueRanges(2, int_oo))
        if bound_sympy(condition, usual) != ValueRanges(sympy.true, sympy.true):
            yield condition, _in_words(str(condition), names)
