"""An instrument and its hardware as numbers: geometry, analysers and gains."""

import math
from functools import cached_property

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.optics import Polarisation, analyser_row, stokes_vector
from hw_sim.optics.geometry import FOOT_TO_FOOT_SIGMAS, Geometry
from hw_sim.optics.particles import bounded_normal
from hw_sim.optics.spheres import Array
from hw_sim.optics.table import blended_elements
from hw_sim.signal.scenario import Hardware

_POLYSTYRENE_INDEX = 1.598
_INT16_RAILS = (-32768, 32767)
# For an instrument whose unit is not a voltage: 16 bits over +-5 V.
_DEFAULT_VOLTS_PER_COUNT = 10 / 65536


class OpticalSetup:
    def __init__(self, instrument: Instrument, hardware: Hardware, relit: Polarisation | None = None) -> None:
        optics, width_s = instrument.optics, instrument.trigger.pulse_width_s
        if not (optics.wavelength_nm and optics.angles_deg and optics.analysers and width_s) or (
            optics.incident is None
        ):
            missing = [f"optics.{key}" for key, value in optics if value is None]
            missing += [] if width_s else ["trigger.pulse_width_s"]
            raise PolarpulseError(f"{instrument.name}: to simulate it, give its file {', '.join(missing)}")
        self.instrument, self.hardware = instrument, hardware
        self.sigma_s = width_s / FOOT_TO_FOOT_SIGMAS
        self.incident = np.array(stokes_vector(optics.incident))
        # The polarisation that the pulses are worked out for, if not the instrument's.
        self.relit = None if relit is None else np.array(stokes_vector(relit))
        self.triggers = np.isin(instrument.channels, instrument.trigger_channels)
        angles_deg, self.angle_of_channel = np.unique(optics.angles_deg, return_inverse=True)
        self.geometry = Geometry(
            wavelength_um=optics.wavelength_nm / 1000,
            medium_index=hardware.medium_index,
            angles_rad=tuple(map(math.radians, angles_deg)),
            aperture_rad=math.radians(hardware.aperture_half_angle_deg),
            beam_radius_um=hardware.beam_radius_um,
            flow_in_scattering_plane=hardware.flow_in_scattering_plane,
        )
        # The flow is as fast as makes the reference bead's pulse the typical one.
        self.point_sigma_s = self.sigma_s / float(self.geometry.broadening(hardware.reference_bead_um))
        # (channels, 4): what each detector reads, as weights on [I, Q, U, V].
        self.matrix = _imperfect(np.array([analyser_row(state) for state in optics.analysers]), hardware)

        volts_per_unit = unit_factor(instrument.unit, "V")
        self.volts_per_count = (
            volts_per_unit * instrument.units_per_count if volts_per_unit else _DEFAULT_VOLTS_PER_COUNT
        )
        self.rails = np.clip(instrument.clip_counts or _INT16_RAILS, *_INT16_RAILS).astype(int).tolist()
        # The volume whose particles are simulated.
        flow = instrument.flow
        ml_per_min = flow.ml_per_min * (1 if flow.focused else hardware.off_centre_radii) if flow else 0
        self.ml_per_s = (ml_per_min or hardware.ml_per_min) / 60
        self.sign = -1 if instrument.trigger.polarity == "negative" else 1

    @cached_property
    def volts_per_cross_section(self) -> Array:
        """Each channel's gain, in volts per square micrometre per steradian."""
        index = complex(_POLYSTYRENE_INDEX / self.hardware.medium_index)
        bead = blended_elements(index, np.array([self.hardware.reference_bead_um]), 0.05, self.geometry)[0]
        return np.asarray(self.hardware.reference_v / bead[self.angle_of_channel, 0])


def _imperfect(ideal: Array, hardware: Hardware) -> Array:
    """Give each analyser an error of gain, of alignment and of retardance, and a leak."""
    rng = np.random.default_rng(hardware.unit)
    errors = bounded_normal(rng, 4 * len(ideal)).reshape(-1, 4)
    # Turning an analyser moves its state twice as far on the Poincare sphere.
    turn = 2 * math.radians(hardware.analyser_error_deg) * errors[:, 1:]
    moved = ideal[:, 1:] + np.cross(turn, ideal[:, 1:])
    moved *= ideal[:, :1] / np.maximum(np.linalg.norm(moved, axis=1, keepdims=True), 1e-12)
    rows = np.hstack([ideal[:, :1], moved * (1 - 2 * hardware.analyser_leak)])
    return np.asarray(rows * np.exp(hardware.gain_error * errors[:, :1]))
