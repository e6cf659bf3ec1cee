"""From a folder of captures to a calibration, and its summary for a program and for a person."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge.console import format_table
from edge.contracts.calibration import Arm, Beads, Calibration
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.sidecar import combined_origin
from host.calibrate.beads import BeadCheck, BeadLot, check_beads
from host.calibrate.captures import Bead, Captures, read_captures
from host.calibrate.matrix import DECIMALS, fit_arms, gains, ideal_rows
from host.calibrate.mie import MieModel


@dataclass(frozen=True)
class CalibrationResult:
    path: Path
    # With the new calibration.
    instrument: Instrument
    calibration: Calibration
    checks: tuple[BeadCheck, ...] = ()
    theory: MieModel | None = None

    def require_agreement(self) -> None:
        for check in self.checks:
            if not check.agrees:
                name, worst = max(check.polarisation.items(), key=lambda item: item[1].excess)
                raise PolarpulseError(
                    f"{self.path / check.bead.name}: {name} is {worst.measured:.2f} but Mie theory gives "
                    f"{worst.mie:.2f}, and {worst.allowed:.2f} is allowed; check the beads' name, "
                    "--medium-index, --aperture-deg and [optics] (--plot shows the comparison)"
                )


def calibrate(
    path: Path,
    instrument: Instrument,
    *,
    match: Instrument | None = None,
    medium_index: float | None = None,
    aperture_deg: float | None = None,
) -> CalibrationResult:
    """Fit the matrices, or keep the instrument's if there are only beads, and then set the scale.

    The scale is that of `match`, else the one that the instrument already has, else the unit's own.
    """
    captures = read_captures(path, instrument)
    instrument = captures.instrument
    standard = _scale_standard(captures, match)
    kept = instrument.calibration if not (captures.dark or captures.lamp) else None
    arms = [arm.model_copy(update={"scale": 1.0}) for arm in kept.arms] if kept else fit_arms(captures)
    origin = combined_origin({captures.origin, kept.origin if kept else captures.origin})

    def result(arms: list[Arm], beads: Beads | None) -> CalibrationResult:
        table = {"origin": origin, "unit": instrument.unit, "beads": beads}
        calibration = validate(Calibration, table | {"arms": [arm.model_dump() for arm in arms]}, path)
        return CalibrationResult(
            path, instrument.model_copy(update={"calibration": calibration}), calibration
        )

    unscaled = result(arms, None)
    if not captures.beads:
        return unscaled
    if standard and standard.beads:
        medium_index = medium_index or standard.beads.medium_index
        aperture_deg = aperture_deg or standard.beads.aperture_deg
    if not (medium_index and aperture_deg):
        raise PolarpulseError(
            f"{path}: to compare its beads with Mie theory, give --medium-index (air 1, water 1.333, "
            "seawater 1.34) and --aperture-deg, the half angle of the cone that each lens collects"
        )
    theory = MieModel(unscaled.instrument, medium_index, aperture_deg)
    checks = tuple(
        check_beads(bead, recordings, unscaled.instrument, theory, _lot_of(standard, bead))
        for bead, recordings in captures.beads.items()
    )
    # The scale comes from the standard's beads, or else from those that were measured most precisely.
    reference = min(checks, key=lambda check: (not _lot_of(standard, check.bead), check.response_error.max()))
    beads = Beads(
        name=reference.bead.name,
        **reference.lot._asdict(),
        medium_index=medium_index,
        aperture_deg=aperture_deg,
        height_spread=round(reference.height_spread, 3),
    )
    scaled = [
        _scaled(arm, response, standard) for arm, response in zip(arms, reference.response, strict=True)
    ]
    return replace(result(scaled, beads), checks=checks, theory=theory)


def _scale_standard(captures: Captures, match: Instrument | None) -> Calibration | None:
    """The calibration whose scale this one must share, if any."""
    own = captures.instrument
    other = match or own
    standard = other.calibration
    if not (standard and standard.beads):
        if match:
            raise PolarpulseError(
                f"--match: '{match.name}' has no scale to match; calibrate it with a recording of beads first"
            )
        return None
    if (other.channels, other.optics, standard.unit) != (own.channels, own.optics, own.unit):
        raise PolarpulseError(
            f"{captures.path}: cannot share the scale of '{other.name}', with other channels, optics or unit"
        )
    if standard.beads.name not in (bead.name for bead in captures.beads):
        instead = "leave out --match" if match else "remove [calibration] from the instrument file"
        raise PolarpulseError(
            f"{captures.path}: has no {standard.beads.name}/, which fixes the scale of '{other.name}'; "
            f"record them, or {instead} to give that scale up"
        )
    return standard


def _lot_of(standard: Calibration | None, bead: Bead) -> BeadLot | None:
    beads = standard.beads if standard else None
    if not beads or beads.name != bead.name:
        return None
    return BeadLot(beads.diameter_um, beads.diameter_spread, beads.refractive_index)


def _scaled(arm: Arm, measured: float, standard: Calibration | None) -> Arm:
    responses = {other.channels: other.response for other in standard.arms} if standard else {}
    response = responses.get(arm.channels) or float(f"{measured:.{DECIMALS + 2}g}")
    return arm.model_copy(update={"scale": round(float(response / measured), DECIMALS), "response": response})


def calibration_json(result: CalibrationResult) -> dict[str, object]:
    calibration = result.calibration
    arms = [
        arm.model_dump(mode="json") | {"angle_deg": angle_deg, "gains": arm_gains}
        for arm, angle_deg, arm_gains in _arms(result)
    ]
    return {
        "calibration_id": calibration.id,
        "origin": calibration.origin,
        "unit": calibration.unit,
        "arms": arms,
        "beads": {check.bead.name: _beads_json(check) for check in result.checks},
        "scale_from": calibration.beads.name if calibration.beads else None,
    }


def _beads_json(check: BeadCheck) -> dict[str, object]:
    return {
        "beads": len(check.heights),
        **check.lot._asdict(),
        "agrees": check.agrees,
        "polarisation": {name: comparison._asdict() for name, comparison in check.polarisation.items()},
        "scale_error": check.response_error.tolist(),
    }


def _arms(result: CalibrationResult) -> Iterator[tuple[Arm, float | None, list[float]]]:
    """Each arm with its scattering angle and its channels' gains."""
    instrument, angles = result.instrument, result.instrument.optics.angles_deg
    for arm in result.calibration.arms:
        channels = [instrument.channels.index(name) for name in arm.channels]
        arm_gains = gains(np.array(arm.matrix), ideal_rows(instrument, channels))
        yield arm, angles[channels[0]] if angles else None, arm_gains.tolist()


def calibration_text(result: CalibrationResult) -> str:
    calibration = result.calibration
    parts = [_arm_text(*arm, calibration.unit) for arm in _arms(result)]
    parts += map(_beads_text, result.checks)
    if beads := calibration.beads:
        errors = next(check.response_error for check in result.checks if check.bead.name == beads.name)
        scales = [
            f"{arm.scale:.3f} ± {error:.1%}" for arm, error in zip(calibration.arms, errors, strict=True)
        ]
        parts.append(f"Scale, from {beads.name}: {', '.join(scales)}")
    else:
        parts.append("With no beads, pulse heights and the balance between angles stay this unit's own.")
    return "\n\n".join(parts)


def _arm_text(arm: Arm, angle_deg: float | None, arm_gains: list[float], unit: str) -> str:
    rows: list[list[object]] = [["channel", f"dark ({unit})", "gain", "I", "Q", "U", "V"]]
    for name, dark, gain, row in zip(arm.channels, arm.dark, arm_gains, arm.matrix, strict=True):
        rows.append([name, f"{dark:.4g}", f"{gain:.3f}", *(f"{weight:z.3f}" for weight in row)])
    where = "Instrument matrix" if angle_deg is None else f"At {angle_deg:g} degrees"
    quality = f"condition number {arm.condition:.2f}, residual {arm.residual:.2%}"
    return f"{where}: {quality if len(rows) > 2 else 'one detector, taken as ideal'}\n{format_table(rows)}"


def _beads_text(check: BeadCheck) -> str:
    lot = check.lot
    heading = (
        f"{check.bead.name}: {len(check.heights):,} beads, as {lot.diameter_um:.3g} um ± "
        f"{lot.diameter_spread:.1%} of index {lot.refractive_index:.3f}"
    )
    if not check.polarisation:
        return f"{heading}; no angle measures polarisation, so nothing is checked"
    rows: list[list[object]] = [["", "measured", "Mie", "allowed"]]
    rows += [[name, *(f"{value:z.3f}" for value in row)] for name, row in check.polarisation.items()]
    return f"{heading}\n{format_table(rows)}"
