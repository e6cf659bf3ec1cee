from host.deploy.mirror import node_folder as node_folder  # noqa  # SHIM
