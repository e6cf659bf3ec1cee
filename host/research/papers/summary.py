"""A study's headline table and its caveats, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any

Result = Mapping[str, Any]

_COMPARABILITY = {
    "simulated": "Our scores are on SIMULATED particles and the papers' on measured ones: the two are not "
    "comparable. Compare our methods only with each other.",
    "measured": "Our scores are on measured particles, but not on the papers' own, so only the "
    "methods' order can be compared.",
    "unknown": "The recordings do not say whether they were measured or simulated, so our scores are not "
    "comparable with the papers'.",
}


def caveats(result: Result) -> list[str]:
    lines = [_COMPARABILITY[result["origin"]]]
    if shared := result["data"]["optimistic_classes"]:
        lines.append(f"Scores are optimistic: no whole recording could be held out for {', '.join(shared)}.")
    if result["epochs"]:
        lines.append(f"Networks were held to {result['epochs']} epochs, and may not have converged.")
    return lines


def accuracy_rows(result: Result) -> list[list[Any]]:
    """The header, then a row for each method."""
    methods, tasks = result["methods"], result["published"]["accuracy"]
    columns = {
        f"ours ({result['origin']})": {
            name: f"{one['accuracy']:.1%} ± {100 * one['accuracy_error']:.1f}"
            for name, one in methods.items()
        },
        "balanced": {name: f"{one['balanced_accuracy']:.1%}" for name, one in methods.items()},
        "MACs": {name: f"{one['macs']:,}" for name, one in methods.items() if "macs" in one},
        **{
            f"paper (measured), {task}": {name: f"{value:.1%}" for name, value in figures.items()}
            for task, figures in tasks.items()
        },
    }
    columns = {title: cells for title, cells in columns.items() if cells.keys() & methods}
    return [
        ["method", *columns],
        *([name, *(one.get(name, "") for one in columns.values())] for name in methods),
    ]


def leak_rows(result: Result) -> list[list[Any]]:
    """The header, then a row for each method that was also run on shuffled samples. It may have none."""
    header = ["method", "particles", "LEAKY accuracy", "on new particles"]
    runs = {name: one.get("shuffled_by_sample") for name, one in result["methods"].items()}
    return [header] + [
        [
            name,
            f"{run['particles']:,}",
            f"{run['leaky_accuracy']:.1%}",
            f"{run['accuracy_on_new_particles']:.1%}",
        ]
        for name, run in runs.items()
        if run
    ]
