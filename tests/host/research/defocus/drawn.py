"""Particle images drawn without the simulator, so that its habits cannot flatter a detector."""

import numpy as np
from scipy.special import erfc

CROSSING = np.array([[40.3, 41.6, 30.4], [52.8, 45.1, 25.7], [100.5, 90.2, 16.3]])


def drawn(circles, shape="rings", size=(128, 144), noise=10.0, edge_px=1.7):
    rows, columns = np.ogrid[: size[0], : size[1]]
    light = np.random.default_rng(0).normal(500, noise, size)
    for x, y, diameter in circles:
        outside = (np.hypot(columns - x, rows - y) - diameter / 2) / edge_px
        light += 400 * (np.exp(-(outside**2)) if shape == "rings" else erfc(outside) / 2)
    return light.round().astype(np.uint16)
