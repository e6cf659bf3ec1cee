"""What charts are made of. Each is a Vega specification, drawn by the browser or by vl-convert alike.

Users' text goes into data and titles only, never into a field's name or an expression.
"""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import vl_convert
from numpy.typing import ArrayLike

Spec = dict[str, Any]

INK, FAINT, SEA = "#1b2730", "#5d6b76", "#12506b"
# A panel fits a phone, and a third of a page.
PANEL_PX, PAGE_PX = 330, 850
_MOST_DECADES = 5
_FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
_CONFIG = {
    "axis": {"domain": False, "ticks": False, "gridColor": "#e2e7eb", "labelColor": FAINT, "labelPadding": 5}
    | {"labelFont": _FONT, "labelFontSize": 11, "labelOverlap": True, "labelSeparation": 6, "labelLimit": 0}
    | {"titleFont": _FONT, "titleFontWeight": "normal", "titleColor": INK},
    "text": {"font": _FONT, "fontSize": 11, "fill": FAINT},
    "legend": {"labelFont": _FONT, "labelLimit": 0, "symbolType": "square", "symbolLimit": 0},
    "title": {"font": _FONT, "subtitleFont": _FONT, "anchor": "start"},
}
_NUMBER = "format(datum.value, abs(datum.value) >= 1e3 ? '~s' : abs(datum.value || 1) < 1e-3 ? '~e' : '~g')"
_TIMES = {"milliseconds": "%H:%M:%S.%L", "seconds": "%H:%M:%S", "minutes": "%H:%M", "hours": "%H:%M"}
_TIMES |= {"date": "%d %b", "week": "%d %b", "month": "%d %b", "quarter": "%d %b", "year": "%Y"}


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    spec: Spec
    # Colours by name. A name with none begins with its own symbol.
    key: Mapping[str, str] = field(default_factory=dict)
    # A class of the style sheet: a "panel" in a grid, as "wide" as the page, or of its "own" size.
    shape: str = "panel"
    # What the pointer reads for each step of a timeline.
    readings: Sequence[str] = ()


def table(name: str, columns: Mapping[str, Sequence[object]], *transforms: Spec) -> Spec:
    flatten = {"type": "flatten", "fields": [*columns]}
    return {"name": name, "values": [columns], "transform": [flatten, *transforms]}


def numbers(values: ArrayLike | Sequence[float | None]) -> list[float | None]:
    """Short in JSON, which has no NaN."""
    return [float(f"{x:.5g}") if math.isfinite(x) else None for x in np.array(values, float).tolist()]


def mark(kind: str, data: str | None = None, /, **channels: object) -> Spec:
    """A channel is a constant, a (scale, field) pair, or Vega's own reference to a value."""
    encoded = {
        name: dict(zip(("scale", "field"), value, strict=True))
        if isinstance(value, tuple)
        else (value if isinstance(value, dict) else {"value": value})
        for name, value in channels.items()
    }
    return {"type": kind, "aria": False, "encode": {"update": encoded}} | (
        {"from": {"data": data}} if data else {}
    )


def signal(expression: str) -> Spec:
    return {"signal": expression}


def value_scale(values: ArrayLike | Sequence[object], log: bool = False, zero: bool = True) -> Spec:
    """It takes in all the values, or on a logarithmic scale their highest decades."""
    known = np.array(values, float)
    known = known[np.isfinite(known)]
    if log and (known > 0).any():
        high = math.floor(math.log10(known.max())) + 1
        low = max(math.floor(math.log10(known[known > 0].min())), high - _MOST_DECADES)
        return {"type": "log", "domain": [10.0**low, 10.0**high], "clamp": True}
    known = np.append(known, [0] * (zero or not known.size))
    domain = [known.min(), known.max() if np.ptp(known) else known.max() + (abs(known.max()) or 1)]
    return {"domain": numbers(domain), "nice": 4, "zero": False}


def plot(
    x: Spec, y: Spec, marks: Sequence[Spec], *data: Spec, height: int, origin: str, titles: Sequence[str]
) -> Spec:
    """`titles` are those of x and, if it needs one, of y. The fixed margins align the charts of a page."""
    axes = []
    for name, scale, size, orient in (
        ("x", x, "min(width/90, 7)", "bottom"),
        ("y", y, "height/50", "left"),
    ):
        axis = {"scale": name, "orient": orient, "grid": True, "tickCount": signal(f"ceil({size})")}
        label = {"encode": {"labels": {"update": {"text": signal(_NUMBER)}}}}
        if scale.get("type") == "log":
            # Vega would label only some of its many ticks, and not always the decades.
            low, high = scale["domain"]
            steps = (1,) if high > 40 * low else (1, 2, 5) if high > 5 * low else range(1, 10)
            ticks = (step * 10.0**power for power in range(-20, 20) for step in steps)
            axis |= {"values": [tick for tick in ticks if low <= tick <= high], "tickCount": 99}
        axes.append(axis | ({"format": _TIMES} if scale.get("type") == "utc" else label))
    axes[0] |= {"title": titles[0], "titlePadding": 3, "labelFlush": True}
    axes[1] |= {"title": "".join(titles[1:]), "titleX": -44}
    stamp = mark("text", text=f"origin: {origin}", x=signal("width"), y=-4, align="right", fontSize=10)
    return {
        "width": PANEL_PX,
        "height": height,
        "padding": {"left": 58 if titles[1:] else 44, "right": 6, "top": 14, "bottom": 36},
        "autosize": {"type": "none", "contains": "padding"},
        "config": _CONFIG,
        "data": data,
        "scales": [{"name": "x", "range": "width"} | x, {"name": "y", "range": "height"} | y],
        "axes": axes,
        "marks": [*marks, stamp],
    }


def as_svg(spec: Spec) -> str:
    # The specification may come from a page that someone else saved, so it may fetch nothing.
    return vl_convert.vega_to_svg(spec, allowed_base_urls=[])


def standalone(chart: Chart) -> Spec:
    """With the title, the unit and the key that a page sets beside it."""
    key = {"name": "key", "type": "ordinal", "domain": [*chart.key]}
    key["range"] = [colour or "transparent" for colour in chart.key.values()]
    (x, *y), title = chart.spec["axes"], {"text": textwrap.wrap(chart.title, 70)}
    if y and not y[0]["title"]:
        spec = chart.spec | {"title": title, "axes": [x, y[0] | {"title": chart.unit}]}
    else:
        spec = chart.spec | {"title": title | {"subtitle": chart.unit}}
    spec |= {"autosize": "pad", "padding": 8, "background": "white"}
    spec |= {"scales": [*spec["scales"], key], "legends": [{"fill": "key"}] if chart.key else []}
    return spec | ({} if chart.shape == "own" else {"width": 400 if chart.shape == "panel" else 700})


def as_file(chart: Spec | str, kind: str) -> bytes:
    """A "png" at 300 dots to the inch, or a "pdf", of a specification or an SVG."""
    svg = chart if isinstance(chart, str) else as_svg(chart)
    if re.search(r"""<[^<>]*href\s*=\s*["'](?!data:|#)""", svg):
        raise ValueError("a chart refers to another file")
    return vl_convert.svg_to_pdf(svg) if kind == "pdf" else vl_convert.svg_to_png(svg, ppi=300)
