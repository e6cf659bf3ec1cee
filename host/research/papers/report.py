"""A study's tables for the terminal, and its report as one HTML page that needs no network or script."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from host.research.figures import drawing
from host.research.papers.results import SUSPENSIONS, LearningCurve, MethodResult, StudyResult
from host.research.papers.seawater import DENSITIES
from host.web.charts import confusion_chart, pulse_chart
from host.web.markup import element, figures, image, page, side_by_side, table

_COMPARABILITY = {
    "simulated": "Our scores are on SIMULATED particles and the papers' on measured ones: the two are not "
    "comparable. Compare our methods only with each other.",
    "measured": "Our scores are on measured particles, but not on the papers' own, so only the "
    "methods' order can be compared.",
    "unknown": "The recordings do not say whether they were measured or simulated, so our scores are not "
    "comparable with the papers'.",
}


def caveats(result: StudyResult) -> list[str]:
    lines = [_COMPARABILITY[result["origin"]]]
    if shared := result["data"]["optimistic_classes"]:
        lines.append(f"Scores are optimistic: no whole recording could be held out for {', '.join(shared)}.")
    if result["epochs"]:
        lines.append(f"Networks were held to {result['epochs']} epochs, and may not have converged.")
    return lines


def accuracy_rows(result: StudyResult) -> list[list[Any]]:
    """The header, then a row for each method."""
    methods, tasks = result["methods"], result["published"]["accuracy"]
    ours = {
        name: f"{one['accuracy']:.1%} ± {100 * one['accuracy_error']:.1f}" for name, one in methods.items()
    }
    columns = {
        f"ours ({result['origin']})": ours,
        "balanced": {name: f"{one['balanced_accuracy']:.1%}" for name, one in methods.items()},
        "MACs": {name: f"{one['macs']:,}" for name, one in methods.items() if "macs" in one},
    }
    for task, scores in tasks.items():
        columns[f"paper (measured), {task}"] = {name: f"{value:.1%}" for name, value in scores.items()}
    columns = {title: cells for title, cells in columns.items() if cells.keys() & methods}
    rows = ([name, *(one.get(name, "") for one in columns.values())] for name in methods)
    return [["method", *columns], *rows]


def leak_rows(result: StudyResult) -> list[list[Any]]:
    """The header, then a row for each method that was also run on shuffled samples. It may have none."""
    rows = [["method", "particles", "LEAKY accuracy", "on new particles"]]
    for name, method in result["methods"].items():
        if run := method.get("shuffled_by_sample"):
            accuracies = (f"{run['leaky_accuracy']:.1%}", f"{run['accuracy_on_new_particles']:.1%}")
            rows.append([name, f"{run['particles']:,}", *accuracies])
    return rows


def render_report(result: StudyResult) -> str:
    sections = (_accuracy, _density, _learning, _confusion, _suspensions, _top_ranked, _similarity)
    title = f"The {result['study']} paper's methods (origin: {result['origin']})"
    return page(title, (part for section in sections for part in section(result)))


def _accuracy(result: StudyResult) -> Iterator[str]:
    split, published, methods = result["data"]["split"], result["published"], result["methods"]
    yield from (element("aside", line) for line in caveats(result))
    yield element("h2", "Accuracy")
    yield element(
        "p",
        f"Instrument '{result['instrument']}', {len(result['classes'])} classes, seed {result['seed']}. "
        f"Every method learnt from the same {split['train']:,} particles, was tuned on "
        f"{split['validation']:,} others and is scored on the same {split['test']:,} held-out ones. ± is the "
        "standard error of counting them; another seed or another day's recordings can differ by more.",
    )
    descriptions = ["", *(method["description"] for method in methods.values())]
    header, *rows = (
        [name, words, *cells]
        for (name, *cells), words in zip(accuracy_rows(result), descriptions, strict=True)
    )
    yield table(header, rows, words=1)
    facts = [f"The paper: {published['paper']}. Its protocol: {published['protocol']}."]
    if "ranking" in published:
        facts.append(f"It ranks its networks {' > '.join(published['ranking'])}.")
    if "default" in methods:
        float_accuracy = methods["default"]["float_accuracy"]
        facts.append(f"Before quantising, our default model scores {float_accuracy:.1%}.")
    yield element("p", " ".join(facts))


def _density(result: StudyResult) -> Iterator[str]:
    if not any(name.startswith(("plp-", "svm-")) for name in result["methods"]):
        return
    yield element("h2", "Accuracy against sampling density")
    chart = _density_chart(result["methods"], result["origin"])
    yield image(chart, "Accuracy against the number of parts in a pulse")
    header, *rows = leak_rows(result)
    if rows:
        yield element(
            "aside",
            "The shuffled figures leak, and are not results. The seawater paper seems to shuffle 11,000 "
            "single rows before it splits them, which puts near copies from one particle on both sides. The "
            "denser the sampling, the fewer particles those rows hold, and the easier they are to learn.",
        )
        yield table(header, rows, "Shuffled by sample, and scored row by row")


def _learning(result: StudyResult) -> Iterator[str]:
    methods = result["methods"]
    curves = {name: one["learning_curve"] for name, one in methods.items() if "learning_curve" in one}
    sigmoid = {name: one for name, one in curves.items() if name.startswith("plp-")}
    deep = {name: one for name, one in curves.items() if name not in sigmoid}
    if curves:
        yield element("h2", "Learning curves")
    for group, text in (
        (deep, "Networks on segments. Their validation set includes the empty class."),
        (sigmoid, "5-6-4 networks, on single parts before the vote. An epoch is one full-batch step."),
    ):
        if group:
            yield element("p", text)
            yield image(_learning_chart(group, result["origin"]), "Accuracy and error against epoch")


def _matrix(result: StudyResult, title: str, rows: list[str], columns: list[str], amounts: Any) -> str:
    return figures([confusion_chart(title, rows, columns, amounts, result["origin"])])


def _confusion(result: StudyResult) -> Iterator[str]:
    methods = result["methods"]
    yield element("h2", "Confusion matrices")
    yield element("p", f"Rows are true classes, in percent; columns are answers. Origin: {result['origin']}.")
    yield side_by_side(
        _matrix(result, f"{name}: {one['accuracy']:.1%}", result["classes"], one["answers"], one["confusion"])
        for name, one in methods.items()
    )
    recalls = [f"{name} {one['empty_recall']:.1%}" for name, one in methods.items() if "empty_recall" in one]
    if recalls:
        yield element("p", f"Segments of held-out background that were called empty: {', '.join(recalls)}.")


def largest_count_error(preset: Sequence[Sequence[int]], counted: Sequence[Sequence[int]]) -> float:
    return float(np.abs(np.divide(counted, preset) - 1).max())


def _suspensions(result: StudyResult) -> Iterator[str]:
    if "suspensions" not in result:
        return
    ours = result["suspensions"]
    yield element("h2", "Mixed suspensions")
    yield element(
        "p",
        f"We count {', '.join(ours['classes'])}, in that order. Our suspensions are drawn from the held-out "
        "particles in the paper's proportions, and each method chooses among these classes alone. The paper "
        "mixed real cultures of four algae, so its errors include those of dosing and sampling.",
    )

    def cells(groups: Sequence[Sequence[int]]) -> list[str]:
        return [", ".join(map(str, group)) for group in groups]

    for caption, preset, counted in (
        (f"Ours ({result['origin']})", ours["preset"], ours["counted"]),
        ("The paper (measured)", SUSPENSIONS, result["published"]["suspensions"]),
    ):
        rows = [["preset", *cells(preset), ""]]
        for name, groups in counted.items():
            rows.append([name, *cells(groups), f"{largest_count_error(preset, groups):.0%}"])
        yield table(["", "group 1", "group 2", "group 3", "largest error"], rows, caption)


def _top_ranked(result: StudyResult) -> Iterator[str]:
    if "top_ranked" not in result:
        return
    ranked = result["top_ranked"]
    yield element("h2", "The top-ranked example of each class")
    yield element("p", f"The held-out particle that {ranked['method']} takes most surely for each class.")
    signals = {name: np.array(one["signal"]) for name, one in ranked["examples"].items()}
    axes = ranked["channels"], ranked["sample_s"], f"signal less background, {ranked['unit']}"
    yield figures(pulse_chart(name, signal, *axes, result["origin"]) for name, signal in signals.items())
    rows = []
    for name, one in ranked["examples"].items():
        position = f"window {one['window']}" if "window" in one else f"{one['time_s']:.6f} s"
        rows.append([name, one["true_class"], one["recording"], position])
    yield table(["taken for", "true class", "recording", "at"], rows, words=2)


def _similarity(result: StudyResult) -> Iterator[str]:
    methods = {name: one for name, one in result["methods"].items() if "similarity" in one}
    if not methods:
        return
    yield element("h2", "Types never trained on")
    yield element("p", f"What each was taken for, in percent, with no rejection. Origin: {result['origin']}.")
    yield side_by_side(
        _matrix(result, name, list(one["similarity"]), one["answers"], list(one["similarity"].values()))
        for name, one in methods.items()
    )
    if findings := result["published"].get("similarity"):
        yield table(["type", "mostly taken for"], findings.items(), "The paper's CNN (measured)", words=1)


def _density_chart(methods: Mapping[str, MethodResult], origin: str) -> bytes:
    """Scores of the split by particle on the left and the leaky ones on the right, on one scale."""

    def series(family: str, read: Any) -> list[float]:
        found = (methods.get(f"{family}-{density}") for density in DENSITIES)
        return [100 * read(method) if method else math.nan for method in found]

    with drawing(3.8, svg := io.BytesIO()) as figure:
        has_network = any(name.startswith("plp-") for name in methods)
        by_particle, *others = figure.subplots(1, 1 + has_network, sharey=True, squeeze=False)[0]
        places = range(len(DENSITIES))
        for family, label in (("plp", "5-6-4 network"), ("svm", "SVM")):
            accuracy = series(family, lambda one: one["accuracy"])
            if not np.isnan(accuracy).all():
                errors = series(family, lambda one: one["accuracy_error"])
                by_particle.errorbar(places, accuracy, errors, marker="o", capsize=3, label=label)
        if "default" in methods:
            default = 100 * methods["default"]["accuracy"]
            by_particle.axhline(default, color="k", ls="--", label="default int8 model")
        by_particle.set(title=f"Split by particle (origin: {origin})", ylabel="accuracy (%)")
        for leaky in others:
            for key, style, label in (
                ("leaky_accuracy", "C3x:", "LEAKY: rows of the particles trained on"),
                ("accuracy_on_new_particles", "C7o-", "the same network, rows of new particles"),
            ):
                rows = series("plp", lambda one, key=key: one["shuffled_by_sample"][key])
                leaky.plot(places, rows, style, label=label)
            leaky.set_title(f"Shuffled by sample (origin: {origin})")
        for axes in (by_particle, *others):
            axes.set_xticks(places, [density.capitalize() for density in DENSITIES])
            axes.set_xlabel("parts in a pulse")
            axes.legend()
    return svg.getvalue()


def _learning_chart(curves: Mapping[str, LearningCurve], origin: str) -> bytes:
    with drawing(3.4, svg := io.BytesIO()) as figure:
        left, right = figure.subplots(1, 2)
        for name, curve in curves.items():
            epochs = np.arange(1, len(curve["mse"]) + 1)
            left.plot(epochs, 100 * np.array(curve["accuracy"]), linewidth=1.2, label=name)
            right.plot(epochs, curve["mse"], linewidth=1.2)
        left.set(ylabel="accuracy (%)")
        right.set(ylabel="mean square error", ylim=(0, None))
        for axes in (left, right):
            axes.set(xlabel="epoch", title=f"Validation set (origin: {origin})")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        left.legend(loc="lower right")
    return svg.getvalue()
