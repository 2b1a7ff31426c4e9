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
    "axes.titlesize": "medium",
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 300,
    "text.parse_math": False,  # A name with dollar signs stays text.
    "text.usetex": False,
}


@contextmanager
def styled_figure(width: float, height: float, font_size: int = 9) -> Iterator[Figure]:
    """Yield a figure of this size in inches. Render it within the block."""
    sizes: dict[Any, Any] = {"font.size": font_size, "figure.titlesize": font_size + 1}
    with matplotlib.rc_context(_STYLE | sizes):
        yield Figure((width, height))


def rendered(drawing: Figure) -> dict[str, bytes]:
    found = {}
    for kind in ("png", "pdf"):
        drawing.savefig(content := io.BytesIO(), format=kind)
        found[kind] = content.getvalue()
        drawing.set_layout_engine("none")  # Laying it out takes half the time, and is now done.
    return found


@contextmanager
def figure(stem: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this size in inches, and then save it as PNG and PDF."""
    with styled_figure(width, height) as drawing:
        yield drawing
        for kind, content in rendered(drawing).items():
            write_atomically(stem.with_name(f"{stem.name}.{kind}"), content)
