"""A user's further measures, each one function of a task's outputs and labels."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator
from torch import Tensor

from clbench.errors import ClbenchError

Measure = Callable[[Tensor, Tensor], Tensor | float]


def _several(given: Any) -> Any:
    if isinstance(given, str):
        return [name.strip() for name in given.split(",") if name.strip()]
    return [given] if callable(given) else given


Measures = Annotated[tuple[str | Measure, ...], BeforeValidator(_several)]
"""Functions, or their names as `module:function`."""


def measure[F: Measure](*, percent: bool, lower_is_better: bool = False) -> Callable[[F], F]:
    """Declare `function(outputs, labels)` a measure, for the setting `measures`.

    It gets all of a task's held-out examples at once, and returns one number. With `percent`, that
    is a fraction, which tables show as a percentage. Its name names its matrix and its column.
    """

    def declare(function: F) -> F:
        if not function.__name__.isidentifier():
            raise ClbenchError("A measure needs a name. Write it with def.")
        vars(function)["unit"] = {"percent": bool(percent), "sign": -1 if lower_is_better else 1}
        return function

    return declare
