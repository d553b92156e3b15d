"""The style and file format of every figure.

Every colour distinction is repeated in a dash pattern or a marker. A file's metadata can name its
creator, so that only that creator replaces it.
"""

import io
import mmap
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pinglab.arguments import check_arguments
from pinglab.errors import require_choice
from pinglab.io.files import write_atomically

BLACK, RED, GREY = "#000000", "#e5383b", "#767676"

# Keywords for `Axes.plot` and `Axes.errorbar`.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "loop-off": {"color": RED, "marker": "s", "linestyle": "--"},
    "loop-on": {"color": BLACK, "marker": "D", "linestyle": "-"},
}
_POPULATIONS = {"e": (BLACK, "-"), "i": (RED, "--")}
_OTHER_COLOURS = ("#1f5fa8", GREY, "#d98e04", "#1b7f5c", "#8e5bb5")
_OTHER_DASHES = ("-", "-.", ":", "--")
_SETTINGS: dict[Any, Any] = {
    "axes.labelsize": 9,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "errorbar.capsize": 2,
    "figure.constrained_layout.use": True,
    "font.size": 8,
    "image.cmap": "cividis",
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
    "svg.hashsalt": "pinglab",
}
RASTER_CREATOR = "pinglab simulate --raster"
VALIDATION_CREATOR = "pinglab validate --plots"
# By suffix. Dates are omitted so that equal figures give equal bytes.
FIGURE_METADATA: dict[str, dict[str, str | None]] = {
    "png": {},
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}


def style() -> AbstractContextManager[None]:
    """Return a context that applies pinglab's Matplotlib settings, and restores the caller's."""
    return matplotlib.rc_context(_SETTINGS)


@check_arguments
def save(figure: Figure, path: Path | str) -> None:
    """Write `figure` to `path` atomically.

    Raises
    ------
    InputError
        If the suffix is not .png, .pdf or .svg.
    """
    with style():
        write_figure(figure, Path(path))


@check_arguments
def population_line(name: str, position: int = 0) -> dict[str, Any]:
    """Return `Axes.plot` keywords: "e" is black, "i" red and dashed, others cycle by `position`."""
    colour = _OTHER_COLOURS[position % len(_OTHER_COLOURS)]
    dash = _OTHER_DASHES[position % len(_OTHER_DASHES)]
    colour, dash = _POPULATIONS.get(name.lower(), (colour, dash))
    return {"color": colour, "linestyle": dash}


def get_display_name(name: object) -> str:
    """Escape `name`, so that Matplotlib neither typesets it as maths nor omits it from a legend."""
    text = str(name)
    if text in _POPULATIONS:
        return text.upper()
    hair_space = "\u200a" if text.startswith("_") else ""
    return hair_space + text.replace("$", r"\$")


def make_integer_locator() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def write_figure(figure: Figure, path: Path, creator: str | None = None) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`. Call it in `style()`."""
    suffix, content = path.suffix.lower().removeprefix("."), io.BytesIO()
    require_choice(f"path {str(path)!r}: suffix", suffix, FIGURE_METADATA)
    metadata = FIGURE_METADATA[suffix] | ({"Creator": creator} if creator else {})
    figure.savefig(content, format=suffix, metadata=metadata)
    write_atomically(path, content.getvalue())


def has_creator(path: Path, creator: str) -> bool:
    """Whether `write_figure` wrote the file at `path` with this `creator`."""
    # The field as PNG, PDF and SVG encode it. A figure that only shows the text does not match.
    fields = (f"Creator\0{creator}", f"/Creator ({creator})", f"<dc:title>{creator}</dc:title>")
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(field.encode()) >= 0 for field in fields)
