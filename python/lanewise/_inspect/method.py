"""A model's methods as explain and profile see them, whatever they were read from."""

from dataclasses import dataclass, field
from typing import Any

from lanewise._graph import Graph
from lanewise._runtime import Model, Options
from lanewise._stored import StoredGraph


@dataclass(frozen=True)
class Leftover:
    """An operator that stays with the host."""

    name: str
    op: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        place = f" ({self.name})" if self.name else ""
        return f"{self.op}{place}: {self.reason}" + (self.remedy and f"; {self.remedy}")


@dataclass(frozen=True)
class Delegate:
    graph: Graph | StoredGraph
    options: Options = field(default_factory=dict)  # those stored with it
    examples: list[Any] | None = None  # the torch tensors that it was exported with
    shapes: list[list[int]] = field(default_factory=list)  # of its inputs when it last ran

    def model(self, options: Options) -> Model:
        given = {name: value for name, value in options.items() if value is not None}
        return Model(self.graph, {**self.options, **given})


@dataclass(frozen=True)
class Method:
    name: str
    delegates: list[Delegate]
    leftovers: list[Leftover]
    note: str = ""  # why none of it ran in Lanewise
