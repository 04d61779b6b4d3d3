"""Charts: inline for a page, and as SVG and PDF files for a paper."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from typing import Any, Self

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PURPLE, PINK = "#0b62b0", "#c4490a", "#087f5b", "#8a3fb5", "#b0245c"
INK, GREY = "#1c2128", "#5c6570"
PHONE_INCHES = 4.1  # at this width, 10-point text is 12 pixels on a screen of 390
# With no dates, the same run gives the same files.
METADATA = {"svg": ("Creator", "Date", "Format", "Type"), "pdf": ("Creator", "CreationDate")}
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # TrueType, since many venues refuse Type 3
    "font.size": 10,
    "text.parse_math": False,  # names come from users
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa2ab",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "grid.color": "#eef0f2",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    figure: Figure

    @classmethod
    def of(cls, name: str, draw: Callable[[Figure], None], size: tuple[float, float]) -> Self:
        with rc_context(STYLE):
            draw(figure := Figure(size, layout="constrained"))
            figure.draw_without_rendering()
            figure.set_layout_engine("none")  # once is enough for every format
        return cls(name, figure)

    def inline(self) -> Markup:
        return Markup("<svg" + self._svg.decode().partition("<svg")[2])

    def files(self) -> dict[str, bytes]:
        return {f"{self.name}.svg": self._svg, f"{self.name}.pdf": self._saved("pdf")}

    @cached_property
    def _svg(self) -> bytes:
        return self._saved("svg")

    def _saved(self, kind: str) -> bytes:
        # The salt keeps the ids of one page's charts apart.
        with rc_context(STYLE | {"svg.hashsalt": self.name}):
            saved = BytesIO()
            self.figure.savefig(saved, format=kind, metadata=dict.fromkeys(METADATA[kind]))
        return saved.getvalue()
