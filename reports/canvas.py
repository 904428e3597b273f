"""The look that all figures share: size, theme and colours, and labels that are never read as mathtext.

Here and wherever a chart is drawn, seaborn and matplotlib are imported late, as every command loads the experiments.
"""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from refusal_bench.tracking.records import METHODS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH = 5.4  # inches: at this width, 10-point labels stay legible on a phone
_PLACES = (3, 9, 1, 2, 4, 0, 7)
"""Of the built-in methods in seaborn's palette, base aside, which is nearly black."""
_STYLE: Any = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial", "sans-serif"],
    "grid.color": "#e6e6e6",
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "refusal-bench",
}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def _styled() -> Any:
    import matplotlib as mpl
    import seaborn as sns

    return mpl.rc_context(sns.axes_style("whitegrid") | _STYLE)


@contextmanager
def canvas(height: float = 3.2) -> Iterator["Axes"]:
    """Yield axes to draw on, in the report's style. Pass seaborn `ax=`, and give `Chart` `figure_of(ax)`."""
    from matplotlib.figure import Figure

    with _styled():
        yield Figure(figsize=(_WIDTH, height), layout="constrained").subplots()


def figure_of(ax: "Axes") -> "Figure":
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def colours(names: Iterable[str]) -> dict[str, str]:
    """Return a colour per name. A method always has the same one; other names take unused ones in order."""
    import seaborn as sns

    palette = sns.color_palette("colorblind").as_hex()
    fixed = dict(zip(METHODS, ["#222222", *(palette[place] for place in _PLACES)], strict=True))
    unique = list(dict.fromkeys(names))
    taken = {fixed[name] for name in unique if name in fixed}
    spare = [colour for colour in palette if colour not in taken]
    others = [name for name in unique if name not in fixed]
    chosen = fixed | {name: spare[i % len(spare)] for i, name in enumerate(others)}
    return {name: chosen[name] for name in unique}


def add_legend(ax: "Axes", palette: Mapping[str, str]) -> None:
    """Add a legend under the axes, where it hides no data."""
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in palette.values()]
    columns = max(1, min(4, 54 // (max(map(len, palette), default=0) + 4)))
    figure_of(ax).legend(
        handles,
        list(palette),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        handletextpad=0.1,
        columnspacing=0.8,
    )


def _save(figure: "Figure", kind: str, undated: dict[str, None]) -> bytes:
    buffer = io.BytesIO()
    with _styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        _drop_mathtext(figure)
        figure.savefig(buffer, format=kind, metadata={"Creator": None, **undated})
    return buffer.getvalue()


def to_svg(figure: "Figure") -> bytes:
    """Return the figure with its labels as literal text, which the viewer's fonts draw."""
    return _NOT_XML.sub("\ufffd", _save(figure, "svg", {"Date": None}).decode()).encode()


def to_pdf(figure: "Figure") -> bytes:
    """Return the figure with its font embedded as TrueType, as publishers ask."""
    return _save(figure, "pdf", {"CreationDate": None})


def _drop_mathtext(figure: "Figure") -> None:
    """Give logarithmic axes plain numbers for ticks, in place of mathtext."""
    from matplotlib.text import Text
    from matplotlib.ticker import LogFormatter, NullFormatter

    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatter):
            axis.set_major_formatter("{x:g}")
        if isinstance(axis.get_minor_formatter(), LogFormatter):
            axis.set_minor_formatter(NullFormatter())
    for text in figure.findobj(Text):
        text.set_parse_math(False)
