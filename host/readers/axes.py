"""Which axis of an array is time, which the channels and which the pulses."""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.instrument import MAX_CHANNELS
from host.readers.sheet import Request

Axes = tuple[str, ...]
STREAM, CUT = ("samples", "channels"), ("pulses", "samples", "channels")
# An axis so many times shorter than every other is the channels, whatever the instrument.
_CLEARLY_SHORTER = 4
_CORNER = 256


def find_axes(
    shape: tuple[int, ...],
    read: Callable[[tuple[slice, ...]], NDArray[Any]],
    request: Request,
    *,
    convention: str,
    channels: int | None = None,
    samples: int | None = None,
) -> Axes:
    """`convention` is "ours" for .npy, "matlab" or "c". The file itself may say how many there are."""
    stated = request.stated
    if stated.axes is not None:
        if len(stated.axes) != len(shape):
            raise request.refusal(f"its shape is {shape}, but {len(stated.axes)} axes were named; name each")
        return stated.axes
    if len(shape) == 1:
        return ("samples",)
    if len(shape) > 3:
        raise request.refusal(
            f"its shape is {shape}; expected (samples, channels) or (pulses, samples, channels)"
        )
    usual = STREAM if len(shape) == 2 else CUT
    layouts: list[Axes] = list(permutations(usual))
    layouts = [each for each in layouts if shape[each.index("samples")] == samples] or layouts
    count = channels or len(stated.channels or ()) or (0 if stated.columns else len(request.wanted))
    fitting = [each for each in layouts if shape[each.index("channels")] == count]
    likely = fitting or _by_size(shape, layouts, convention)
    if len(shape) == 2 and count == 1 and not fitting and min(shape) > 2:
        likely = []
    if convention == "ours" and usual in likely:
        return usual
    if len(likely) == 1:
        return likely[0]
    if len(shape) == 3 and len(likely) == 2:
        first = likely[0]
        is_customary = first == CUT or (first[0] == "pulses" and convention != "matlab")
        if is_customary and not _smoother_across_pulses(read((slice(_CORNER),) * 3), first):
            return first
    if len(likely) < 2:
        likely = [each for each in layouts if shape[each.index("channels")] <= MAX_CHANNELS]
        likely += [("pulses", "samples"), ("samples", "pulses")] if len(shape) == 2 else []
    if not likely:
        raise request.refusal(f"no axis of its shape {shape} is within the limit of {MAX_CHANNELS} channels")
    limit = f", and the limit is {MAX_CHANNELS} channels" if min(shape) > MAX_CHANNELS else ""
    raise request.refusal(
        f"its shape {shape} does not show which axis is time{limit}: it may be "
        f"{' or '.join(','.join(each) for each in likely)}; say which, as with "
        f"{request.settle('--layout', ','.join(likely[0]), axes=likely[0])}"
    )


def _by_size(shape: tuple[int, ...], layouts: list[Axes], convention: str) -> list[Axes]:
    if len(layouts) == 1 or (convention == "ours" and shape[-1] <= min(shape[-2], MAX_CHANNELS)):
        return layouts[:1]
    least, next_least, *_ = sorted(shape)
    if least > MAX_CHANNELS or (least * _CLEARLY_SHORTER > next_least and next_least <= MAX_CHANNELS):
        return []
    return [each for each in layouts if shape[each.index("channels")] == least]


def _smoother_across_pulses(corner: NDArray[Any], axes: Axes) -> bool:
    """A signal changes less from sample to sample than from particle to particle."""
    if min(corner.shape[axes.index(axis)] for axis in CUT[:2]) < 2:
        return bool(corner.shape[axes.index("samples")] < 2)
    with np.errstate(all="ignore"):
        across, along = (np.diff(corner.astype(float), axis=axes.index(axis)).std() for axis in CUT[:2])
    return bool(across < 0.7 * along)
