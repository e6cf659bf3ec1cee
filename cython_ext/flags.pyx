"""The bits of a pulse's flags, which flags.pxd defines for both Cython and Python."""
