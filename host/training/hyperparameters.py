from host.training.batches import choose_recipe as choose_recipe  # SHIM
