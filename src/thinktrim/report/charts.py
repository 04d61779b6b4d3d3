"""Charts as inline SVG."""

from collections.abc import Callable
from io import StringIO

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = (
    "#0b62b0",
    "#c4490a",
    "#087f5b",
    "#8a3fb5",
    "#a07800",
    "#b0245c",
    "#0b7f96",
    "#1f2933",
    "#6b8e00",
    "#8c5a3c",
)
MARKERS = "sD^*PvX<>h"
GREY = "#5c6570"
METADATA = ("Creator", "Date", "Format", "Type")
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "thinktrim",
    "font.size": 11,
    "text.parse_math": False,  # names come from users
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}


def chart(draw: Callable[[Axes], None], size: tuple[float, float] = (7.6, 4.4)) -> Markup:
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(size, layout="constrained")
        draw(figure.subplots())
        figure.savefig(drawing := StringIO(), format="svg", metadata=dict.fromkeys(METADATA))
    return Markup("<svg" + drawing.getvalue().partition("<svg")[2])
