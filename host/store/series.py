"""A node's figures as they are published: by interval or on a grid, with what is declared of each class."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import merge
from itertools import groupby
from typing import NamedTuple, TypeVar

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.intervals import Interval
from edge.contracts.settings import TOTAL
from edge.contracts.taxa import Factors, Taxon
from edge.quantify.interval_sums import IntervalSums
from edge.records.intervals import HOUR_US, StoredInterval, estimate_interval, joined, middle_us, setup_of
from edge.records.means import mean_interval
from host.store.filters import RecordFilter
from host.store.grid import Grid, Step
from host.store.intervals import IntervalStore
from host.store.sizes import Heights, Sizes, estimate_sizes, is_alike, mean_sizes

T = TypeVar("T")


class _Total(NamedTuple):
    row: StoredInterval
    sums: IntervalSums
    heights: Heights | None


class Figures(NamedTuple):
    interval: Interval
    # By class.
    taxa: Mapping[str, Taxon]
    factors: Mapping[str, Factors] = {}
    # On a grid: the step; and if it had several set-ups, the intervals of which this is the mean.
    step: Step | None = None
    parts: Sequence[Interval] = ()
    sizes: Sizes | None = None

    def live_s(self, kind: str, name: str) -> float:
        """The time that the figures of a class, of unknown particles or of the total rest on."""
        parts = self.parts or [self.interval]
        if kind == "class":
            return sum(one.live_s for one in parts if name in one.classes)
        return sum(one.live_s for one in parts if kind == TOTAL or one.unknown)


@dataclass(frozen=True)
class Declared:
    """What the user gives in place of what the records say."""

    taxa: Mapping[str, Taxon] = field(default_factory=dict)
    factors: Mapping[str, Factors] = field(default_factory=dict)
    # An instrument whose `[sizing]` stands for that of every run.
    sized: Instrument | None = None


class Series:
    def __init__(
        self, store: IntervalStore, wanted: RecordFilter, declared: Declared, sizes: bool = False
    ) -> None:
        self._store, self._wanted, self._declared = store, wanted, declared
        self._has_sizes = sizes
        self._aggregator, manifests = store.aggregator, store.aggregator.manifests
        self._taxa = store.sbd.taxa | {model_id: one.taxa for model_id, one in manifests.items()}
        self._factors = {model_id: one.factors for model_id, one in manifests.items()}

    def intervals(self) -> Iterator[Figures]:
        """In the order recorded."""
        totals = filter(None, (self._added([row]) for row in self._store.rows(self._wanted)))
        reports = map(self._described, self._store.reports(self._wanted))
        return merge(map(self._estimated, totals), reports, key=lambda one: one.interval.start_utc)

    def steps(self, grid: Grid) -> Iterator[list[Figures]]:
        """For each step that has signal, in order of time, the figures of each of its set-ups."""
        totals, reports = self._totals(grid), defaultdict(list)
        for one in self._store.reports(self._wanted):
            reports[grid.step_at(middle_us(one))].append(self._described(one))
        for step in sorted({*totals, *reports}):
            parts = [*map(self._estimated, totals.pop(step, ()))]
            if step in reports:
                alike = _grouped([*parts, *reports[step]], lambda one: setup_of(one.interval))
                parts = [mean_figures(group) for group in alike]
            yield [one._replace(step=step, parts=()) for one in parts]

    def _totals(self, grid: Grid) -> dict[Step, list[_Total]]:
        """Rows of one step need not be neighbours: messages come late, and clocks and models go back."""
        aggregator, step = self._aggregator, Step(0, 0)

        def key(row: StoredInterval) -> tuple[Step, object]:
            nonlocal step
            if not step[0] <= (middle := row.middle_us) < step[1]:
                step = grid.step_at(middle)
            return step, aggregator.setup(row)

        totals: dict[Step, list[_Total]] = defaultdict(list)
        for (own, _), rows in groupby(self._store.rows(self._wanted, HOUR_US, grid), key):
            # Sizes need each row's own threshold and flags.
            for new in filter(None, map(self._added, ([row] for row in rows) if self._has_sizes else [rows])):
                setup = new.row.model, aggregator.setup(new.row)
                for at, (row, sums, heights) in enumerate(totals[own]):
                    if (row.model, aggregator.setup(row)) == setup:
                        sums += new.sums
                        if heights and new.heights:
                            heights.add(new.heights)
                        totals[own][at] = _Total(joined([row, new.row]), sums, heights)
                        break
                else:
                    totals[own].append(new)
        return totals

    def _added(self, rows: Iterable[StoredInterval]) -> _Total | None:
        if not (total := self._aggregator.add(rows)):
            return None
        row, sums = total
        if (given := self._declared.sized) and not is_alike(given, sums.instrument):
            raise PolarpulseError(
                f"{self._store.records.node}: run {row.run} has other optics, trigger channels or unit than "
                f"'{given.name}', whose beads cannot size it; leave that run out with --start, --end or --run"
            )
        sizing = self._has_sizes and (given or sums.instrument).sizing
        return _Total(row, sums, Heights(sizing, sums, row.faults) if sizing else None)

    def _estimated(self, total: _Total) -> Figures:
        row, sums, heights = total
        interval = estimate_interval(row, sums, self._aggregator.runs[row.run])
        return self._described(interval)._replace(
            sizes=estimate_sizes(heights, sums, interval) if heights else None
        )

    def _described(self, interval: Interval) -> Figures:
        model_id, declared = interval.model_id or "", self._declared
        taxa = declared.taxa or self._taxa.get(model_id, {})
        return Figures(interval, taxa, declared.factors or self._factors.get(model_id, {}))


def mean_figures(parts: Sequence[Figures]) -> Figures:
    """A class keeps its taxon and its factors only if all the parts that have it agree on them."""
    if len(parts) == 1:
        return parts[0]
    intervals = sorted((one.interval for one in parts), key=lambda one: one.start_utc)
    mean = mean_interval(intervals)

    def agreed(table_of: Callable[[Figures], Mapping[str, T]]) -> dict[str, T]:
        found = {}
        for name in mean.classes:
            first, *others = {table_of(one).get(name) for one in parts if name in one.interval.classes}
            if first and not others:
                found[name] = first
        return found

    taxa, factors = agreed(lambda one: one.taxa), agreed(lambda one: one.factors)
    sizes = mean_sizes([(one.interval, one.sizes) for one in parts])
    return Figures(mean, taxa, factors, parts[0].step, intervals, sizes)


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> Iterable[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()
