"""The table of translations, by operator name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from lanewise._compat import schema_of

Function = TypeVar("Function", bound=Callable[..., object])

REWRITE = "express it with the operators in docs/operators.md, or leave it to the host"


class Unsupported(Exception):
    """Leaves an operator to the host. Users read both the reason and the remedy."""

    def __init__(self, reason: str, remedy: str = REWRITE) -> None:
        super().__init__(reason, remedy)
        self.reason = reason
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.reason}; {self.remedy}"


@dataclass(frozen=True)
class Translation:
    function: Callable[..., object]
    data_ints: bool
    takes_complex: bool = False


TRANSLATIONS: dict[str, Translation] = {}
# For when an argument or a result is complex, where the usual translation takes only real ones.
COMPLEX_TRANSLATIONS: dict[str, Translation] = {}


def translates(
    *names: str, data_ints: bool = False, takes_complex: bool = False
) -> Callable[[Function], Function]:
    """Registers a translation of overloads such as "aten.add.Tensor", or "aten.relu" (default).

    The function takes the Translator, then each argument of the schema in order, with defaults
    filled in, but for those that only say where a tensor is stored. A tensor is a Value, a dtype a
    DType, and a SymInt an int or a Size. A Scalar that is computed at run time is a Size or a Value
    of rank 0. With `data_ints`, an integer argument read from a tensor is such a Value too.
    With `takes_complex`, a complex tensor is a pairs.Complex, and may be returned as one.

    It returns what the operator does: a Value, a sequence of them, or None. It may return
    NotImplemented, to have torch's decomposition tried instead.
    """

    def register(function: Function) -> Function:
        for name in names:
            key = name.removesuffix(".default")
            if key in TRANSLATIONS:
                raise ValueError(f"{name} has two translations")
            TRANSLATIONS[key] = Translation(function, data_ints, takes_complex)
        return function

    return register


def translates_complex(*names: str) -> Callable[[Function], Function]:
    """As `translates` with `takes_complex`, for operators that have another for real tensors."""

    def register(function: Function) -> Function:
        COMPLEX_TRANSLATIONS.update(dict.fromkeys(names, Translation(function, False, True)))
        return function

    return register


def operator_name(target: Any) -> str:
    """The name that `translates` uses. An edge operator has that of its ATen original."""
    schema = schema_of(target)
    if schema is None:
        return str(getattr(target, "__name__", target))
    return f"{schema.name.replace('::', '.')}.{schema.overload_name}".removesuffix(".")


def find(name: str, is_complex: bool = False) -> Translation | None:
    """A view's translation also serves its copying twin, such as view_copy."""
    if name not in TRANSLATIONS:
        namespace, operator, *overload = name.split(".")
        name = ".".join([namespace, operator.removesuffix("_copy"), *overload])
    found = TRANSLATIONS.get(name)
    if is_complex and found and not found.takes_complex:
        variant = COMPLEX_TRANSLATIONS.get(name)
        return variant and replace(variant, data_ints=found.data_ints)
    return found
