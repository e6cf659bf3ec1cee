from host.training.dataset import select_pulses as select_pulses  # SHIM
