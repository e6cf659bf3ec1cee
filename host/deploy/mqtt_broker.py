from host.deploy.mqtt import broker_of as broker_of  # noqa  # SHIM
from host.deploy.mqtt import connect as connect  # noqa  # SHIM
from host.deploy.mqtt import is_mqtt as is_mqtt  # noqa  # SHIM
