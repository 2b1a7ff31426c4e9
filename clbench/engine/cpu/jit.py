"""How the CPU kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numpy.typing import NDArray

Array = NDArray[Any]


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use, and cache on disk if possible.

    Without fast-math every version of a kernel rounds alike, so a term of zero changes no bit.
    NumPy's error model leaves out the checks on division that would prevent vectorising.
    """
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # No folder is writable, as in a container run as a user.
        compiled.enable_caching()
    return cast(Function, compiled)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper into each kernel that calls it, so that its vectors stay in registers."""
    return cast(Function, numba.njit(function, forceinline=True, error_model="numpy"))
