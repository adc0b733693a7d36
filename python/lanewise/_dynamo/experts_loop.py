"""Names the switch that replaces transformers' loop over experts, which no tracer can follow."""

import sys
import warnings
from pathlib import PurePath

from lanewise._compat import TracingContext

_ADVICE = (
    "transformers' eager loop over experts cannot be traced. "
    'Call model.set_experts_implementation("grouped_mm"), and Lanewise runs the experts whole.'
)


def _is_theirs(filename: str) -> bool:
    return "transformers" in PurePath(filename).parts


def warn_if_traced() -> None:
    """For a graph that Dynamo has just traced, which ends where the loop begins."""
    for code in TracingContext.get_traced_code() or ():
        is_loop = code.co_qualname.endswith("Experts.forward") and "nonzero" in code.co_names
        if is_loop and _is_theirs(code.co_filename):
            warnings.warn(_ADVICE, stacklevel=1)
            return


def annotate_failure() -> None:
    """For the error, if any, that ends Dynamo's tracing: with fullgraph, a graph may not break."""
    error = sys.exception()
    for frame in (getattr(error, "real_stack", None) or [])[-1:]:
        if error and _is_theirs(frame.filename) and "expert_" in (frame.line or ""):
            error.add_note(_ADVICE)
