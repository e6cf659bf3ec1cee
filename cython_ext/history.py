from cython_ext.sample_buffer import LARGEST_SAMPLE as LARGEST_SAMPLE  # SHIM
