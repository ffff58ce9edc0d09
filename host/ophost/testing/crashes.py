"""Turn an exception from an operator into a failure that says where it arose, and probably why."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ophost.contract.sample import Sample
from ophost.testing.subject import CheckError, failure

_LIBRARIES = (f"{Path(__file__).parent.parent}/", f"{Path(np.__file__).parent}/", "<")
# The first of these words that the message has gives the cause.
_CAUSES = {
    "did not declare": "declare_backward_dependency leaves out an array that backward reads",
    "inferred dtype": "infer_type is wrong, or a NumPy scalar or a new array changes the dtype",
    "inferred shape": "infer_shape is wrong, or axes are swapped, or a broadcast is not summed",
    "read-only": "the operator writes into an input or an incoming gradient. Write into a copy",
    "is frozen": "the operator keeps state on itself, where all calls would share it",
    "no backward": "backward is missing. If there is no gradient, use `non_differentiable`",
    "gave None": "a gradient is missing, or an input is missing from `non_differentiable`",
    "overwritten": "an array that backward needs is a buffer that another call uses too",
    "broadcast": "infer_shape is wrong, or axes are swapped, or shapes of one call are kept",
}


@contextlib.contextmanager
def explained(operator: str, sample: Sample) -> Iterator[None]:
    try:
        yield
    except CheckError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames[1:] if not f.filename.startswith(_LIBRARIES)]
        problem = f"{type(error).__name__}: {error}"
        cause = "the sample does not fit the operator's declarations"
        if own:
            problem += f"\n  raised in {own[-1].name}, at {own[-1].filename}:{own[-1].lineno}"
            cause = f"{own[-1].name} cannot handle this sample, or the sample is not a valid call"
        cause = next((text for words, text in _CAUSES.items() if words in str(error)), cause)
        raise failure(operator, sample, problem, cause) from error
