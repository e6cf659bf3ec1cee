"""Linking the particles of a sequence into tracks, with their velocities."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import trackpy

from edge.contracts.errors import PolarpulseError
from host.research.defocus.labelled import CIRCLE_COLUMNS

# A particle may go unseen for this many frames, as it does while another covers it.
_MEMORY_FRAMES = 2
# Particles that outrun the search are linked by chance or not at all. With fewer linked, all are suspect.
_LEAST_LINKED_SHARE = 0.6
# Of the search range: by how much a step may differ from the last. Chance links seldom agree so well.
_MOST_CHANGE_OF_STEP = 0.3


def link_tracks(
    particles: pa.Table, max_step_px: float, frame_rate_hz: float | None, pixel_um: float | None
) -> pa.Table:
    """Add `track`, and velocities in the units that are known. A doubtful link gives none."""
    table = particles.to_pandas()
    added = {"track": _track_numbers(table, max_step_px).sort_index()}
    length, period = "um" if pixel_um else "px", "s" if frame_rate_hz else "frame"
    time = table["frame"] / (frame_rate_hz or 1)
    places = {f"v{axis}_{length}": table[f"{axis}_px"] * (pixel_um or 1) for axis in "xy"}
    if "z_um" in table:
        places["vz_um"] = table["z_um"]
    if frame_rate_hz:
        added["time_s"] = time

    def change(values: "pd.Series[float]") -> "pd.Series[float]":
        """Across both neighbours in the track, or to the only one at its ends."""
        along = values.groupby(added["track"])
        first, last = along.cumcount() == 0, along.cumcount(ascending=False) == 0
        return along.shift(-1).mask(last, values) - along.shift(1).mask(first, values)

    is_sound = _is_soundly_linked(table, added["track"], max_step_px)
    for name, at in places.items():
        added[f"{name}_per_{period}"] = (change(at) / change(time)).round(4).where(is_sound)
    for name, values in added.items():
        particles = particles.append_column(name, pa.array(values))
    return particles.sort_by("track")


def _is_soundly_linked(
    particles: pd.DataFrame, track: "pd.Series[Any]", max_step_px: float
) -> "pd.Series[Any]":
    """Whether the steps to and from each particle agree, or at a track's end the two nearest."""
    frame = particles["frame"]
    steps = particles[["x_px", "y_px"]].groupby(track).diff().div(frame.groupby(track).diff(), axis=0)
    is_linked = steps["x_px"].notna()
    if frame.nunique() < 2:
        return is_linked
    change = np.hypot(*(steps.groupby(track).shift(-1) - steps).to_numpy().T)
    along = pd.Series(change, particles.index).groupby(track)
    is_sound = along.ffill().groupby(track).bfill() <= _MOST_CHANGE_OF_STEP * max_step_px
    if frame.nunique() == 2:
        is_sound |= track.duplicated(keep=False)
    linked_share = (is_linked & is_sound)[frame > frame.min()].mean()
    if linked_share < _LEAST_LINKED_SHARE:
        raise PolarpulseError(
            f"--max-step-px: only {linked_share:.0%} of the particles can be followed in steps of up to "
            f"{max_step_px:g} px, so velocities would be wrong; raise it, or film faster"
        )
    return is_sound


def _track_numbers(particles: pd.DataFrame, max_step_px: float) -> "pd.Series[Any]":
    if particles.empty:
        return pd.Series(dtype=np.int64)
    trackpy.quiet()
    try:
        # Diameter is the third coordinate, which keeps apart particles that cross at different depths.
        linked = trackpy.link(
            particles, max_step_px, list(CIRCLE_COLUMNS), memory=_MEMORY_FRAMES, link_strategy="recursive"
        )
    except trackpy.SubnetOversizeException:
        raise PolarpulseError(
            f"--max-step-px: too many particles lie within {max_step_px:g} px of each other to be linked; "
            "lower it, or film faster"
        ) from None
    numbers: pd.Series[Any] = linked["particle"]
    return numbers
