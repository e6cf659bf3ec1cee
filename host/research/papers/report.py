"""A study as one HTML page that needs no network and runs no script."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from host.research.papers import figures
from host.research.papers.experiments import largest_count_error
from host.research.papers.published import SUSPENSIONS
from host.research.papers.summary import Result, accuracy_rows, caveats, leak_rows
from host.web.charts import confusion_chart, pulses_chart
from host.web.markup import element, image, page, side_by_side, table


def render_report(result: Result) -> str:
    sections = (_accuracy, _density, _learning, _confusion, _suspensions, _top_ranked, _similarity)
    title = f"The {result['study']} paper's methods (origin: {result['origin']})"
    return page(title, (part for section in sections for part in section(result)))


def _accuracy(result: Result) -> Iterator[str]:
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
        facts.append(
            f"Before quantising, our default model scores {methods['default']['float_accuracy']:.1%}."
        )
    yield element("p", " ".join(facts))


def _density(result: Result) -> Iterator[str]:
    if not any(name.startswith(("plp-", "svm-")) for name in result["methods"]):
        return
    yield element("h2", "Accuracy against sampling density")
    chart = figures.accuracy_against_density(result["methods"], result["origin"])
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


def _learning(result: Result) -> Iterator[str]:
    curves = {name: one for name, one in result["methods"].items() if "learning_curve" in one}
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
            yield image(figures.learning_curves(group, result["origin"]), "Accuracy and error against epoch")


def _matrix(result: Result, title: str, rows: list[str], columns: list[str], amounts: Any) -> str:
    chart = confusion_chart(title, rows, columns, amounts, result["origin"])
    return image(chart, f"{title}. What was answered for {', '.join(rows)}")


def _confusion(result: Result) -> Iterator[str]:
    yield element("h2", "Confusion matrices")
    yield element("p", f"Rows are true classes, in percent; columns are answers. Origin: {result['origin']}.")
    yield side_by_side(
        _matrix(result, f"{name}: {one['accuracy']:.1%}", result["classes"], one["answers"], one["confusion"])
        for name, one in result["methods"].items()
    )
    recalls = [
        f"{name} {one['empty_recall']:.1%}"
        for name, one in result["methods"].items()
        if "empty_recall" in one
    ]
    if recalls:
        yield element("p", f"Segments of held-out background that were called empty: {', '.join(recalls)}.")


def _suspensions(result: Result) -> Iterator[str]:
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
    for caption, preset, counted in (
        (f"Ours ({result['origin']})", ours["preset"], ours["counted"]),
        ("The paper (measured)", SUSPENSIONS, result["published"]["suspensions"]),
    ):
        rows = [
            [
                name,
                *(", ".join(map(str, group)) for group in groups),
                f"{largest_count_error(preset, groups):.0%}",
            ]
            for name, groups in counted.items()
        ]
        truth = ["preset", *(", ".join(map(str, group)) for group in preset), ""]
        yield table(["", "group 1", "group 2", "group 3", "largest error"], [truth, *rows], caption)


def _top_ranked(result: Result) -> Iterator[str]:
    if "top_ranked" not in result:
        return
    ranked = result["top_ranked"]
    yield element("h2", "The top-ranked example of each class")
    yield element("p", f"The held-out particle that {ranked['method']} takes most surely for each class.")
    signals = {name: np.array(one["signal"]) for name, one in ranked["examples"].items()}
    quantity = f"signal less background ({ranked['unit']})"
    chart = pulses_chart(signals, ranked["channels"], ranked["sample_s"], quantity, result["origin"])
    yield image(chart, "The signals of each class's example")
    rows = (
        [
            name,
            one["true_class"],
            one["recording"],
            f"window {one['window']}" if "window" in one else f"{one['time_s']:.6f} s",
        ]
        for name, one in ranked["examples"].items()
    )
    yield table(["taken for", "true class", "recording", "at"], rows, words=2)


def _similarity(result: Result) -> Iterator[str]:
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
