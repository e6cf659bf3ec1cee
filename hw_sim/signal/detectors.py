"""Detectors and amplifiers: background light, noise, integration, dark level, drift and mains hum."""

import math

import numpy as np

from cython_ext import synthesis
from edge.contracts.optics import stokes_vector
from hw_sim.optics.geometry import REACH_SIGMAS
from hw_sim.optics.spheres import Array
from hw_sim.signal.optical_setup import OpticalSetup
from hw_sim.signal.scenario import Scenario, value_at

_DRIFT_PERIODS_S = np.array([7.0, 31.0, 140.0, 600.0])
_THIRD_HARMONIC = 0.3
# A fully fouled window scatters this many times the clean one's stray light into the detectors.
_FOULED_STRAY_LIGHT = 20.0


class Detectors:
    def __init__(self, rig: OpticalSetup, scenario: Scenario, rng: np.random.Generator) -> None:
        self._rig, self._scenario, self._rng = rig, scenario, rng
        hardware, channels = rig.hardware, len(rig.matrix)
        self._rate_hz = rig.instrument.sample_rate_hz
        # Noise is white up to half the sample rate, as behind an anti-aliasing filter that suits the rate.
        self._electronic_variance = hardware.noise_v_per_root_hz**2 * self._rate_hz / 2
        self._shot_variance_per_v = hardware.photoelectron_v_s * self._rate_hz
        self._unpolarised = rig.matrix[:, 0].astype(np.float32)
        lamp = scenario.lamp_v * rig.matrix @ stokes_vector(scenario.lamp_polarisation)
        self._lamp_v = lamp.astype(np.float32)

        self.dark_v = hardware.dark_v * np.random.default_rng([hardware.unit, 1]).uniform(0.8, 1.2, channels)
        self._drift_hz = rng.uniform(0.7, 1.4, (channels, len(_DRIFT_PERIODS_S))) / _DRIFT_PERIODS_S
        self._drift_phases = rng.uniform(0, 2 * math.pi, self._drift_hz.shape)
        self._drift_v = hardware.drift_v * np.sqrt(2 * _DRIFT_PERIODS_S / _DRIFT_PERIODS_S.sum())
        self._hum_v = (hardware.hum_v * rng.uniform(0.6, 1.4, channels)).astype(np.float32)
        self._hum_hz = hardware.mains_hz * rng.uniform(0.999, 1.001)
        self._hum_cycles = rng.random()

        self._keep, self._gain = self._integrator(1 / self._rate_hz)
        self._level = self._steady_v(np.zeros(1))[0].astype(np.float32)

    def read_out(self, volts: Array, first_frame: int) -> None:
        """Turn a block of the particles' light into the detectors' output, in place."""
        times_s = (first_frame + np.arange(len(volts))) / self._rate_hz
        ambient = self._ambient_v(times_s).astype(np.float32)
        synthesis.add_background(volts, self._lamp_v, self._lamp_v, ambient, self._unpolarised)
        if self._rig.hardware.integrator_s is None:
            self._add_noise(volts, self._electronic_variance, self._shot_variance_per_v)
        else:
            self._add_noise(volts, 0.0, self._shot_variance_per_v)
            synthesis.integrate(volts, self._keep, self._gain, self._level)
            self._add_noise(volts, self._electronic_variance, 0.0)
        if self._rig.sign < 0:
            np.negative(volts, out=volts)

        cycles = self._hum_hz * times_s + self._hum_cycles
        phase = (2 * math.pi * (cycles - np.floor(cycles))).astype(np.float32)
        hum: Array = np.sin(phase) + _THIRD_HARMONIC * np.sin(3 * phase)
        start, end = self._offset_v(times_s[0]), self._offset_v(times_s[-1] + 1 / self._rate_hz)
        synthesis.add_background(volts, start, end, hum, self._hum_v)

    def measure(self, knots: Array, times_s: Array) -> tuple[Array, Array, Array]:
        """Of each pulse alone: the trigger sum's height in volts and in sigmas, and whether it saturates."""
        rig = self._rig
        step_s = 2 * REACH_SIGMAS * rig.sigma_s / synthesis.peak_steps(knots.shape[1])
        peaks = np.empty((len(knots), knots.shape[2] + 1), np.float32)
        keep, gain = self._integrator(step_s)
        synthesis.pulse_peaks(knots, REACH_SIGMAS, keep, gain, rig.triggers.astype(np.float32), peaks)

        steady_v = self._steady_v(times_s)
        shot_variance = self._shot_variance_per_v * steady_v * self._gain / (1 + self._keep)
        noise_v = np.sqrt((self._electronic_variance + shot_variance) @ rig.triggers)
        counts = (self.dark_v + rig.sign * (steady_v + peaks[:, :-1])) / rig.volts_per_count
        saturated = ((counts <= rig.rails[0]) | (counts >= rig.rails[1])).any(axis=1)
        heights_v = peaks[:, -1]
        sigmas = np.divide(heights_v, noise_v, out=np.full(len(knots), np.inf), where=noise_v > 0)
        return heights_v, sigmas, saturated

    def _add_noise(self, volts: Array, variance: float, variance_per_v: float) -> None:
        normal = self._rng.standard_normal(volts.size, np.float32)
        synthesis.add_noise(volts.reshape(-1), normal, variance, variance_per_v)

    def _ambient_v(self, times_s: Array) -> Array:
        scenario = self._scenario
        stray_v = self._rig.hardware.stray_light_v * value_at(scenario.laser_power, times_s)
        fouled = 1 + _FOULED_STRAY_LIGHT * value_at(scenario.fouling, times_s)
        return np.asarray(stray_v * fouled + value_at(scenario.daylight_v, times_s))

    def _steady_v(self, times_s: Array) -> Array:
        """The output (times, channels) that background light alone would settle at."""
        light_v = self._lamp_v + np.outer(self._ambient_v(times_s), self._unpolarised)
        return np.asarray(light_v * self._gain / (1 - self._keep))

    def _offset_v(self, time_s: float) -> Array:
        drift = np.sin(2 * math.pi * self._drift_hz * time_s + self._drift_phases) @ self._drift_v
        return np.asarray(self.dark_v + drift, np.float32)

    def _integrator(self, step_s: float) -> tuple[Array, Array]:
        """Per channel, the leaky integrator whose step from a typical pulse equals that pulse's height."""
        rig = self._rig
        keep, gain = np.zeros(len(rig.matrix), np.float32), np.ones(len(rig.matrix), np.float32)
        if (hold_s := rig.hardware.integrator_s) is not None:
            # A separate trigger detector stays prompt.
            integrating = rig.triggers if rig.triggers.all() else ~rig.triggers
            keep[integrating] = math.exp(-step_s / hold_s)
            gain[integrating] = (
                -math.expm1(-step_s / hold_s) * hold_s / (math.sqrt(2 * math.pi) * rig.sigma_s)
            )
        return keep, gain
