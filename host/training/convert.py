from host.training.conversion import to_tflite as to_tflite  # SHIM
