"""One look for every figure."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from clbench.files import write_atomically

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")

_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "figure.constrained_layout.use": True,
    "figure.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 200,
    "text.parse_math": False,  # A name with dollar signs stays text.
    "text.usetex": False,
}


@contextmanager
def figure(stem: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this size in inches, and then save it as PNG and PDF."""
    with matplotlib.rc_context(_STYLE):
        drawing = Figure((width, height))
        yield drawing
        for kind in ("png", "pdf"):
            content = io.BytesIO()
            drawing.savefig(content, format=kind)
            write_atomically(stem.with_name(f"{stem.name}.{kind}"), content.getvalue())
