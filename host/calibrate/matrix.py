"""Polarimeter calibration: each arm's instrument matrix, by least squares on known states of a lamp.

The readings are checked first, because a wrong capture can fit as well as a right one.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.optimize import least_squares

from edge.contracts.calibration import Arm
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.optics import Polarisation, analyser_row, stokes_vector
from host.calibrate.captures import (
    DARK,
    Captures,
    DcLevel,
    arms_of,
    pooled_level,
    read_level,
    state_name,
    states_needed,
)
from host.calibrate.mie import Array

# Fractions of a capture's brightest channel.
_MAX_DRIFT = 0.02
_MAX_BELOW_DARK = 0.03
_DEAD_CHANNEL = 0.02
# A capture this dim, relative to the brightest of its state, was meant for another arm.
_OTHER_ARM = 0.2
_MIN_SIGNAL_TO_NOISE = 30
# States span a direction of Stokes space if their singular value along it is at least this.
MIN_SPAN = 0.3
# A reading within this angle of its state's ideal one is never called mislabelled.
_NEAR_RAD = 0.15
MAX_RESIDUAL = 0.01
# Times the ideal analysers' condition number.
MAX_CONDITION = 5
# No analyser tells states apart better than a perfect one; this leaves room for drift.
MAX_EFFICIENCY = 1.04
# A weak prior on the lamp: a 10% change in its brightness costs as much as a residual of 0.05%.
_BRIGHTNESS_WEIGHT = 0.005
DECIMALS = 6


@dataclass(frozen=True)
class _Readings:
    """What one arm read in each state of the lamp."""

    channels: tuple[str, ...]
    # (channels, 4): the ideal analysers.
    ideal: Array
    paths: list[Path]
    states: list[Polarisation]
    # (channels, captures): the level above dark, positive whichever way the detectors swing.
    light: Array

    @property
    def stokes(self) -> Array:
        return _stokes(self.states)

    @property
    def rough_gains(self) -> Array:
        """Gains that hardly depend on the captures' labels, so that the labels can be checked with them."""
        return np.asarray(self.light.sum(axis=1) / (self.ideal @ self.stokes).sum(axis=1))


def ideal_rows(instrument: Instrument, arm: list[int]) -> Array:
    return np.array([analyser_row((instrument.optics.analysers or ())[k]) for k in arm])


def _checked_readings(
    instrument: Instrument,
    arm: list[int],
    dark: DcLevel,
    lamp: list[tuple[Polarisation, DcLevel]],
    folder: Path,
) -> _Readings:
    names = tuple(instrument.channels[k] for k in arm)
    _require_enough_states([state for state, _ in lamp], states_needed(instrument, arm), folder)
    swings = np.array([(level.mean - dark.mean)[arm] for _, level in lamp])
    is_negative = {"positive": False, "negative": True}.get(instrument.trigger.polarity, swings.sum() < 0)
    swings = -swings if is_negative else swings
    strengths = np.abs(swings).max(axis=1)
    illuminated = [
        k
        for k, (state, _) in enumerate(lamp)
        if strengths[k] >= _OTHER_ARM * strengths[[other == state for other, _ in lamp]].max()
    ]
    for k in illuminated:
        _require_steady_light(lamp[k][1], dark, swings[k], arm, names)
    readings = _Readings(
        names,
        ideal_rows(instrument, arm),
        [lamp[k][1].path for k in illuminated],
        [lamp[k][0] for k in illuminated],
        swings[illuminated].T,
    )
    brightest = readings.light.max(axis=1)
    if brightest.min() < _DEAD_CHANNEL * brightest.max():
        raise PolarpulseError(
            f"{folder}: channel '{names[brightest.argmin()]}' sees no light in any state; check its detector "
            "and wiring"
        )
    _require_correct_labels(readings)
    return readings


def _stokes(states: list[Polarisation]) -> Array:
    return np.array([stokes_vector(state) for state in states]).reshape(-1, 4).T


def _require_enough_states(recorded: list[Polarisation], needed: list[Polarisation], folder: Path) -> None:
    """The lamp's brightness in each state is unknown too, so the others must span without any one of them."""
    distinct = _stokes(list(dict.fromkeys(recorded)))[: 4 if "rcp" in needed else 3]
    others = [np.delete(distinct, k, axis=1) for k in range(distinct.shape[1])]
    spans = all(np.linalg.eigvalsh(rest @ rest.T)[0] >= MIN_SPAN**2 for rest in others)
    if len(others) < len(needed) or not spans:
        missing = ", ".join(state_name(state) for state in needed if state not in recorded)
        raise PolarpulseError(
            f"{folder}: too few states of the lamp to fix and check the matrix; add {missing}"
        )


def _require_steady_light(
    level: DcLevel, dark: DcLevel, light: Array, arm: list[int], names: tuple[str, ...]
) -> None:
    strength = np.abs(light).max()
    if strength <= _MIN_SIGNAL_TO_NOISE * dark.noise[arm].max():
        raise PolarpulseError(
            f"{level.path}: too dim: {', '.join(names)} differ from {DARK}/ by at most {strength:.3g}, under "
            f"{_MIN_SIGNAL_TO_NOISE} times the noise there; brighten the lamp, and check that it was off "
            f"for {DARK}/ and that the inputs are DC-coupled"
        )
    for capture in (dark, level):
        drift = capture.drift[arm] / strength
        if drift.max() > _MAX_DRIFT:
            raise PolarpulseError(
                f"{capture.path}: unsteady: channel '{names[drift.argmax()]}' moves by {drift.max():.1%} "
                f"of the lamp's level, and {_MAX_DRIFT:.0%} is allowed; let the lamp warm up, stop the "
                "flow, keep daylight out, and replace this capture"
            )
    if light.min() < -_MAX_BELOW_DARK * strength:
        raise PolarpulseError(
            f"{level.path}: channel '{names[light.argmin()]}' has less light than in {dark.path}; check that "
            "the lamp was off there, and the instrument's trigger.polarity"
        )


def _require_correct_labels(readings: _Readings) -> None:
    """Two swapped states can fit perfectly, with a mirrored matrix. Only the nominal analysers tell."""
    candidates: list[Polarisation] = [*readings.states, 0.0, 45.0, 90.0, 135.0, "none", "lcp", "rcp"]
    expected = readings.ideal @ _stokes(candidates)
    found = readings.light / readings.rough_gains[:, None]
    lengths = np.outer(np.linalg.norm(found, axis=0), np.linalg.norm(expected, axis=0))
    apart_rad = np.arccos(np.clip(found.T @ expected / np.maximum(lengths, 1e-30), -1, 1))
    own, nearest = apart_rad.diagonal(), apart_rad.min(axis=1)
    wrong = (own > _NEAR_RAD) & (own > 2 * nearest)
    if wrong.any():
        worst = int(np.argmax(np.where(wrong, own, 0)))
        raise PolarpulseError(
            f"{readings.paths[worst]}: mislabelled: it reads like "
            f"{state_name(candidates[apart_rad[worst].argmin()])}, not {state_name(readings.states[worst])}; "
            f"move or replace it, or check that {', '.join(readings.channels)} are wired and turned as "
            "optics.analysers says"
        )


def fit_arms(captures: Captures) -> list[Arm]:
    instrument = captures.instrument
    if not captures.dark:
        raise PolarpulseError(
            f"{captures.path}: has no {DARK}/; record it with the lamp off. Without CAPTURES this command "
            "lists all that it needs"
        )
    dark = pooled_level([read_level(recording, instrument.unit) for recording in captures.dark])
    lamp = [(state, read_level(recording, instrument.unit)) for state, recording in captures.lamp]
    arms = []
    for arm in arms_of(instrument):
        if len(arm) == 1:
            fit = _Fit(ideal_rows(instrument, arm), np.eye(1), condition=1, residual=0)
        else:
            fit = _fit_arm(_checked_readings(instrument, arm, dark, lamp, captures.path), captures.path)
        # Adding zero turns -0.0 into 0.0.
        matrix, correction = ((each.round(DECIMALS) + 0.0).tolist() for each in (fit.matrix, fit.correction))
        arms.append(
            Arm(
                channels=tuple(instrument.channels[k] for k in arm),
                dark=tuple(float(f"{level:.{DECIMALS}g}") for level in dark.mean[arm]),
                matrix=matrix,
                correction=correction,
                condition=round(fit.condition, 3),
                residual=round(fit.residual, DECIMALS),
            )
        )
    return arms


class _Fit(NamedTuple):
    matrix: Array
    # Takes the arm's channels to the ideal ones.
    correction: Array
    condition: float
    residual: float


def _fit_arm(readings: _Readings, folder: Path) -> _Fit:
    """Gains are relative, with a geometric mean of 1, because the lamp's brightness is not known."""
    ideal = readings.ideal
    names = ", ".join(readings.channels)
    matrix, errors = _fit_matrix(readings)
    residual = float(np.sqrt(np.mean(errors**2)))
    if residual > MAX_RESIDUAL:
        raise PolarpulseError(
            f"{folder}: no matrix fits the captures of {names}: the residual is {residual:.1%} and "
            f"{MAX_RESIDUAL:.0%} is allowed; check the polariser's angles, the wave plate and that the "
            "detectors are linear at this brightness"
        )
    # The diattenuation: 1 for a perfect analyser and 0 for none.
    efficiency = np.linalg.norm(matrix[:, 1:], axis=1) / matrix[:, 0]
    if efficiency.max() > MAX_EFFICIENCY:
        raise PolarpulseError(
            f"{folder}: channel '{readings.channels[efficiency.argmax()]}' would need an analyser "
            f"{efficiency.max():.0%} as good as a perfect one, so a state is not what its name says; check "
            "the polariser's angles and the wave plate"
        )
    matrix /= np.exp(np.log(gains(matrix, ideal)).mean())
    basis = orth(ideal.T)
    balanced = matrix / gains(matrix, ideal)[:, None]
    condition, best = np.linalg.cond(balanced @ basis), np.linalg.cond(ideal @ basis)
    if condition > MAX_CONDITION * best:
        raise PolarpulseError(
            f"{folder}: {names} hardly tell some states apart: the condition number is {condition:.0f}, and "
            f"{best:.1f} for ideal analysers; check that each is in place and turned as optics.analysers says"
        )
    # Redundant channels leave a choice. Staying nearest to a plain change of gain keeps each channel's
    # noise its own, as it is in the ideal instrument.
    correction = np.eye(len(ideal)) + (ideal - balanced) @ basis @ np.linalg.pinv(balanced @ basis)
    return _Fit(matrix, correction / gains(matrix, ideal), float(condition), residual)


def gains(matrix: Array, ideal: Array) -> Array:
    return matrix[:, 0] / ideal[:, 0]


def _fit_matrix(readings: _Readings) -> tuple[Array, Array]:
    """The matrix, and each reading's residual as a fraction of its capture's intensity.

    Turning a polariser or adding a wave plate changes the lamp's brightness, so each capture has its own.
    Given those, the matrix is a linear fit.
    """
    stokes, rough_gains = readings.stokes, readings.rough_gains[:, None]
    light, expected = readings.light / rough_gains, readings.ideal @ stokes
    # What no state probes, such as V with linear light alone, stays as in the ideal analyser.
    inverse = np.linalg.pinv(stokes, MIN_SPAN / 2 / np.linalg.norm(stokes, 2))

    def solve(log_brightness: Array) -> tuple[Array, Array]:
        per_unit = light / np.exp(log_brightness - log_brightness.mean())
        matrix = readings.ideal + (per_unit - expected) @ inverse
        return matrix, per_unit - matrix @ stokes

    def residuals(log_brightness: Array) -> Array:
        return np.append(solve(log_brightness)[1], _BRIGHTNESS_WEIGHT * log_brightness)

    matrix, errors = solve(least_squares(residuals, np.zeros(light.shape[1])).x)
    return matrix * rough_gains, errors
