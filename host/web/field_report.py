"""The page of `host evaluate --field`: instrument against microscope, class by class."""

import io
import math

import numpy as np

from host.training.field.evaluation import FieldEvaluation, agreement_rows, caveats
from host.web.charts import GREY, MOST_PANELS, drawing, panels, short
from host.web.markup import element, image, page, table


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
        image(_agreement_chart(result), "Instrument against microscope for each class"),
    ]
    return page(f"Model {result['model_id']} against the microscope (origin: {result['origin']})", parts)


def _agreement_chart(result: FieldEvaluation) -> bytes:
    classes = list(result["classes"].items())[:MOST_PANELS]
    unit, scale = ("% of particles", 100) if result["unit"] == "share" else ("per mL", 1)
    with drawing(0.6 + 3 * math.ceil(len(classes) / 3), svg := io.BytesIO()) as figure:
        for axes, (name, each) in zip(panels(figure, len(classes), 3), classes, strict=True):
            for one in each["samples"]:
                x = scale * np.array([one["microscope_low"], one["microscope"], one["microscope_high"]])
                y = scale * np.array([one["low"], one["instrument"], one["high"] or one["instrument"]])
                face = "white" if one["cross_validated"] else "C0"
                bars = {"xerr": np.abs(np.diff(x))[:, None], "yerr": np.abs(np.diff(y))[:, None]}
                axes.errorbar(x[1], y[1], **bars, fmt="o", color="C0", mfc=face, elinewidth=0.8, ms=4)
            top = max(axes.get_xlim()[1], axes.get_ylim()[1])
            axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
            axes.set(title=short(name), xlim=(-0.03 * top, top), ylim=(-0.03 * top, top), box_aspect=1)
        figure.supxlabel(
            f"microscope, {unit}; open points are cross-validated; origin: {result['origin']}", fontsize=9
        )
        figure.supylabel(f"instrument, {unit}", fontsize=9)
    return svg.getvalue()
