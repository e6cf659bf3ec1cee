"""The mean of intervals whose sums cannot be added: satellite reports have none, and set-ups' differ."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from edge.contracts.intervals import WARNINGS, Abundance, Estimate, Health, Interval, Qartod
from edge.contracts.sidecar import combined_origin
from edge.quantify.readings import mean_readings

CLOCKS_WORST_FIRST = ("replayed", "unsynchronised", "stated", "corrected", "synchronised")
_FLAGS_WORST_FIRST = (Qartod.FAIL, Qartod.SUSPECT, Qartod.PASS, Qartod.NOT_EVALUATED, Qartod.MISSING)


def mean_interval(parts: Sequence[Interval]) -> Interval:
    """Values and limits are averaged over live time; those of a class, over that of the models that know it.

    This treats the parts' errors as fully correlated, as those of the flow and the model are. Counting errors
    are not, so the confidence interval is wider than one from the sums would be.
    """
    if len(parts) == 1:
        return parts[0]
    classes = {}
    for name in dict.fromkeys(name for one in parts for name in one.classes):
        models = {one.model_id for one in parts if name in one.classes}
        own = [one for one in parts if one.model_id in models]
        # A class that a lost message held is not known for the whole.
        if all(name in one.classes for one in own):
            classes[name] = _mean_abundance([one.classes[name] for one in own], own)
    labelled, unknown = [one for one in parts if one.unknown], [one.unknown for one in parts if one.unknown]
    model_origins = {one.model_origin for one in parts if one.model_origin}
    return replace(
        parts[0],
        start_utc=min(one.start_utc for one in parts),
        end_utc=max(one.end_utc for one in parts),
        clock=min((one.clock for one in parts), key=CLOCKS_WORST_FIRST.index),
        closed=all(one.closed for one in parts),
        instrument=_joined(one.instrument for one in parts) or "",
        unit=_joined(one.unit for one in parts) or "",
        origin=combined_origin({one.origin for one in parts}),
        model_id=_joined(one.model_id for one in parts),
        model_origin=combined_origin(model_origins) if model_origins else None,
        calibration_id=_joined(one.calibration_id for one in parts),
        duration_s=sum(one.duration_s for one in parts),
        live_s=sum(one.live_s for one in parts),
        total=_mean_abundance([one.total for one in parts], parts),
        classes=classes,
        unknown=_mean_abundance(unknown, labelled) if unknown else None,
        shares_corrected=any(one.shares_corrected for one in parts),
        lower_bound=any(one.lower_bound for one in parts),
        health=_mean_health(parts),
        flags={
            test: min((one.flags[test] for one in parts), key=_FLAGS_WORST_FIRST.index)
            for test in parts[0].flags
        },
        warnings=tuple(name for name in WARNINGS if any(name in one.warnings for one in parts)),
        summary=any(one.summary for one in parts),
        readings=mean_readings([one.readings for one in parts], [one.duration_s for one in parts]),
    )


def _joined(texts: Iterable[str | None]) -> str | None:
    return "|".join(dict.fromkeys(filter(None, texts))) or None


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / (sum(weights) or 1)


def _mean_if_known(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    """Parts with no weight need have no value."""
    counted = [value for value, weight in zip(values, weights, strict=True) if weight]
    return _mean([value or 0 for value in values], weights) if counted and None not in counted else None


def _mean_estimate(estimates: Sequence[Estimate | None], weights: Sequence[float]) -> Estimate | None:
    value, low, high = (
        _mean_if_known([getattr(one, part, None) for one in estimates], weights)
        for part in ("value", "low", "high")
    )
    return None if value is None or low is None else Estimate(value, low, high)


def _mean_abundance(parts: Sequence[Abundance], intervals: Sequence[Interval]) -> Abundance:
    live_s, counts = [one.live_s for one in intervals], [one.total.count for one in intervals]
    volumes = [one.volume_ml for one, each in zip(parts, live_s, strict=True) if each]
    return Abundance(
        sum(one.count for one in parts),
        share=_mean_estimate([one.share for one in parts], counts),
        rate_per_s=_mean_estimate([one.rate_per_s for one in parts], live_s),
        concentration_per_ml=_mean_estimate([one.concentration_per_ml for one in parts], live_s),
        volume_ml=sum(filter(None, volumes)) if volumes and None not in volumes else None,
        volume_uncertainty=_mean_if_known([one.volume_uncertainty for one in parts], live_s),
        detection_limit_share=_mean_if_known([one.detection_limit_share for one in parts], counts),
        detection_limit_per_ml=_mean_if_known([one.detection_limit_per_ml for one in parts], live_s),
    )


def _mean_health(parts: Sequence[Interval]) -> Health:
    healths, counts = [one.health for one in parts], [one.total.count for one in parts]
    noisy = [(one.health.trigger_noise, one.duration_s) for one in parts if one.health.trigger_noise]
    return Health(
        baseline=None,
        channel_noise=None,
        trigger_noise=_mean(*zip(*noisy, strict=True)) if noisy else None,
        saturated_share=_mean([one.saturated_share for one in healths], counts),
        coincident_share=_mean([one.coincident_share for one in healths], counts),
        hidden_share=_mean([one.hidden_share for one in healths], counts),
        classified_share=_mean([one.classified_share for one in healths], [max(each, 1) for each in counts]),
        too_long=None,
        dead_channels=tuple(dict.fromkeys(name for one in healths for name in one.dead_channels)),
    )
