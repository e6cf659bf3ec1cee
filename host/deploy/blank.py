from host.deploy.preflight import require_quiet_on_noise as require_quiet_on_noise  # noqa  # SHIM
