"""[I, q, u, v, DOP] as a classifier's input."""

import numpy as np

from edge.contracts.instrument import Instrument
from edge.pulses.stokes import StokesSolver
from host.research.papers.waveforms import Floats

# Noise takes the ratios of a dim sample far past 1, and a few such values would set their scale.
_LARGEST_RATIO = 1.5
# Intensity is logarithmic above this quantile, and linear below it, where it may be zero.
_DIM_QUANTILE = 0.01


def visible_parameters(instrument: Instrument) -> list[str]:
    """The Stokes columns that the analysers give: no `v` behind linear ones, and a set for each angle."""
    columns = StokesSolver(instrument)(np.ones((1, len(instrument.channels)), np.float32))
    return [name for name, values in columns.items() if np.isfinite(values[0])]


class PolarisationInputs:
    """Turns rows of channel values into parameters, standardised on the rows that it was made from."""

    def __init__(self, instrument: Instrument, rows: Floats) -> None:
        self._solver, self._names = StokesSolver(instrument), visible_parameters(instrument)
        self._is_intensity = np.array([name.partition("_")[0] == "i" for name in self._names])
        intensities = self.parameters(rows)[:, self._is_intensity]
        self._dim = np.array(
            [np.quantile(one[one > 0], _DIM_QUANTILE) if one.any() else 1 for one in intensities.T],
            np.float32,
        )
        compressed = self._compressed(rows)
        self._mean, self._spread = compressed.mean(axis=0), np.maximum(compressed.std(axis=0), 1e-3)

    def parameters(self, rows: Floats) -> Floats:
        """Where there is no light, all are zero."""
        columns = self._solver(rows)
        values = np.nan_to_num(np.column_stack([columns[name] for name in self._names]))
        low = np.where(self._is_intensity, 0, -_LARGEST_RATIO)
        high = np.where(self._is_intensity, np.inf, _LARGEST_RATIO)
        return np.asarray(np.clip(values, low, high), np.float32)

    def _compressed(self, rows: Floats) -> Floats:
        values = self.parameters(rows)
        values[:, self._is_intensity] = np.arcsinh(values[:, self._is_intensity] / self._dim)
        return values

    def __call__(self, rows: Floats) -> Floats:
        return np.asarray((self._compressed(rows) - self._mean) / self._spread, np.float32)
