from hw_sim.optics.table import ROWS as ROWS  # noqa  # SHIM
from hw_sim.optics.table import COLUMNS as COLUMNS  # SHIM
from hw_sim.optics.table import Aperture as Aperture  # SHIM
