from host.training.fitting import EarlyStopping as EarlyStopping  # SHIM
