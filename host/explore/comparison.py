"""`host compare`: two models' labels for the very same sampled pulses."""

from typing import TypedDict

import numpy as np

from edge.contracts.bundle import Bundle
from edge.records.reader import Records
from host.explore.sample import read_sample
from host.store.filters import RecordFilter
from host.store.intervals import IntervalStore

# Shares are then good to a few hundredths of a point, and each model takes seconds.
_MOST_PULSES = 200_000


class Comparison(TypedDict):
    # The second is None for the labels as recorded.
    model_ids: list[str | None]
    origin: str
    pulses: int
    agreement: float
    # Shares of all particles: by the first model's label, then by the second's.
    shares: dict[str, dict[str, float]]


def compare_models(records: Records, wanted: RecordFilter, model: Bundle, other: Bundle | None) -> Comparison:
    stores = [IntervalStore(records, cached=True, model=each) for each in (model, other)]
    first, second = (read_sample(store, wanted, _MOST_PULSES) for store in stores)
    stores[0].note_damage()
    # A running node may thin its sample between the two readings, and a model may not fit every run.
    _, rows, theirs = np.intersect1d(first.time_us, second.time_us, return_indices=True)
    table = np.zeros((len(first.labels), len(second.labels)))
    np.add.at(table, (first.label[rows], second.label[theirs]), first.weight[rows])
    shares = {
        name: {key: share for key, share in zip(second.labels, row, strict=True) if share}
        for name, row in zip(first.labels, (table / table.sum()).tolist(), strict=True)
        if any(row)
    }
    return {
        "model_ids": [model.model_id, other.model_id if other else None],
        "origin": first.origin,
        "pulses": len(rows),
        "agreement": sum(row.get(name, 0) for name, row in shares.items()),
        "shares": shares,
    }


def comparison_rows(result: Comparison) -> list[list[object]]:
    """A table for people, headings first."""
    (first, second), shares = result["model_ids"], result["shares"]
    rows: list[list[object]] = [["label", first, second or "as recorded", "in both", "the rest were mostly"]]
    for name in dict.fromkeys([*shares, *(name for row in shares.values() for name in row)]):
        own, theirs = shares.get(name, {}), sum(row.get(name, 0) for row in shares.values())
        source = max(sorted(own.keys() - {name}), key=own.__getitem__, default="-")
        rows.append(
            [name, *(f"{each:.2%}" for each in (sum(own.values()), theirs, own.get(name, 0))), source]
        )
    return rows
