"""The page of `host evaluate --field`: instrument against microscope, class by class."""

from typing import Any

from host.training.field.evaluation import FieldEvaluation, agreement_rows, caveats
from host.web import vega
from host.web.markup import element, figures, page, table


def field_page(result: FieldEvaluation) -> str:
    header, *rows = agreement_rows(result)
    parts = [
        *(element("aside", line) for line in caveats(result)),
        table([str(each) for each in header], rows),
        element(
            "p",
            "Coverage is the share of the samples in which instrument and microscope agree within both their "
            "95% confidence intervals. A false detection claims more than a count of zero could have missed.",
        ),
        figures(_agreement_chart(name, one["samples"], result) for name, one in result["classes"].items()),
    ]
    return page(f"Model {result['model_id']} against the microscope (origin: {result['origin']})", parts)


def _agreement_chart(name: str, samples: list[Any], result: FieldEvaluation) -> vega.Chart:
    unit, factor = ("% of particles", 100) if result["unit"] == "share" else ("per mL", 1)
    keys = "microscope", "microscope_low", "microscope_high", "instrument", "low", "high"
    # A lower bound has no upper limit to draw.
    rows = [one | {"high": one["high"] or one["instrument"]} for one in samples]
    columns = {key: vega.numbers([factor * one[key] for one in rows]) for key in keys}
    fills = {"fill": ["white" if one["cross_validated"] else vega.SEA for one in samples]}
    point = {"x": ("x", "microscope"), "y": ("y", "instrument"), "stroke": vega.SEA, "strokeWidth": 1}
    marks = [
        vega.mark("rule", x=0, y=vega.signal("height"), x2=vega.signal("width"), y2=0, stroke=vega.FAINT),
        vega.mark("rule", "rows", **point | {"x": ("x", "microscope_low"), "x2": ("x", "microscope_high")}),
        vega.mark("rule", "rows", **point | {"y": ("y", "low"), "y2": ("y", "high")}),
        vega.mark("symbol", "rows", **point, fill={"field": "fill"}, size=40),
    ]
    scale, data = vega.value_scale([*columns.values()]), vega.table("rows", columns | fills)
    titles = "microscope", "instrument"
    spec = vega.plot(scale, scale, marks, data, height=310, origin=result["origin"], titles=titles)
    return vega.Chart(name, unit, spec, {"○ cross-validated": ""} if "white" in fills["fill"] else {})
