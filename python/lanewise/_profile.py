"""Tells where a model's time goes."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lanewise._inspect import inputs, sources
from lanewise._inspect.method import Delegate, Method
from lanewise._inspect.profile import Profile, measure
from lanewise._library import Error
from lanewise._runtime import Model, Option, Options
from lanewise._text import counted, printable


class Timing:
    """Print it for the tables, or use `to_json`."""

    def __init__(self, profiles: list[Profile], methods: list[Method], top: int) -> None:
        self._profiles = profiles
        self._left = sum(len(method.leftovers) for method in methods)
        self._notes = [f"{method.name}: {method.note}" for method in methods if method.note]
        self._top = top

    def __repr__(self) -> str:
        parts = ["\n".join(found.lines(self._top)) for found in self._profiles]
        parts += [f"Not timed: {counted(self._left, 'host operator')}."] * (self._left > 0)
        return "\n\n".join([*parts, *map(printable, self._notes)])

    def to_json(self) -> str:
        delegates = [found.to_dict() for found in self._profiles]
        fields = {"delegates": delegates, "host_operators": self._left, "notes": self._notes}
        return json.dumps(fields, indent=2)


def usual_arguments(delegate: Delegate, model: Model) -> inputs.Arguments:
    if delegate.examples is None:
        return inputs.made_up(model, delegate.shapes)
    return inputs.Arguments(model, inputs.from_examples(delegate.examples, model.inputs()))


def time_methods(
    methods: list[Method],
    arguments: Callable[[Delegate, Model], inputs.Arguments],
    runs: int,
    top: int,
    options: Options,
) -> Timing:
    profiles = []
    for method in methods:
        for index, delegate in enumerate(method.delegates):
            name = f"{method.name}[{index}]" if len(method.delegates) > 1 else method.name
            model = delegate.model(options)
            profiles.append(measure(name, model, arguments(delegate, model), runs))
    return Timing(profiles, methods, top)


def profile(
    source: object,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    runs: int = 10,
    top: int = 15,
    **options: Option,
) -> Timing:
    """Times each step of whatever `explain` takes. `options` are those of the C API.

    A model from torch.compile is called once with `args` and `kwargs`, and timed on that call's
    data. Without them it is timed on made-up data, in the shapes of its last call.
    """
    if runs < 1 or top < 1:
        raise Error(f"runs and top must be positive, not {runs} and {top}")
    if args is None and kwargs is None:
        methods = sources.read(source)
    elif isinstance(args, tuple | list | None):
        methods = sources.read_call(source, args or (), kwargs or {})
    else:
        raise TypeError(f"args is a tuple of the model's arguments, not a {type(args).__name__}")
    if not any(method.delegates or method.note for method in methods):
        raise Error("nothing in this program is delegated to Lanewise; see lanewise.explain")
    return time_methods(methods, usual_arguments, runs, top, options)
