from edge.pulses.labelling import Load as Load  # SHIM
from edge.pulses.labelling import Subsampler as Thinning  # noqa  # SHIM
