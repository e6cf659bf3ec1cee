"""A real Mosquitto on loopback, with the TLS, passwords and access rules that docs/links.md gives."""

import getpass
import os
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from edge.contracts.links import Broker
from edge.links.mqtt.connection import Connection
from tests.support.programs import need
from tests.support.waiting import wait_for

DOCS = Path(__file__).parents[2] / "docs" / "links.md"


def eventually(condition):
    return wait_for(condition, patience_s=240)


def password_of(user):
    return f"sesame-of-{user}"


def make_certificate(folder, ip=None):
    command = re.search(r"openssl req.*?broker\.pem", DOCS.read_text(), re.DOTALL)[0].replace("\\\n", "")
    if ip:
        command = command.replace("subjectAltName=", f"subjectAltName=IP:{ip},")
    words = shlex.split(command.replace("broker.example.org", "localhost"))
    subprocess.run(words, cwd=folder, check=True, capture_output=True)
    return folder / "broker.pem"


class Mosquitto:
    """`with Mosquitto(folder) as broker`. Every user's password is `password_of(user)`."""

    def __init__(self, folder, users=("north", "south")):
        need("mosquitto", "mosquitto_passwd", "openssl")
        self.folder, self._process = folder, None
        folder.mkdir(parents=True, exist_ok=True)
        self._settings, access = re.findall(r"```text\n(.*?)```", DOCS.read_text(), re.DOTALL)
        (folder / "access").write_text(access)
        make_certificate(folder)
        (folder / "passwords").write_text(
            "".join(f"{user}:{password_of(user)}\n" for user in ("shore", *users))
        )
        subprocess.run(["mosquitto_passwd", "-U", folder / "passwords"], check=True, capture_output=True)

    def __enter__(self):
        # Below the range that the kernel hands out, so that no connection takes it while the broker is down.
        for port in range(20_000 + os.getpid() % 500 * 20, 32_000):
            self.port = port
            if self._try_start():
                break
        self.address = f"mqtts://localhost:{self.port}"
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        eventually(self._try_start)

    def kill(self):
        """It forgets whatever it has not saved."""
        self._process.kill()
        self._process.wait()

    def admit(self, folder, user):
        """Give a node's folder, or the host's configuration folder, what it needs to connect as this user."""
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.folder / "broker.pem", folder / "broker-ca.pem")
        (folder / "secrets.toml").write_text(f'mqtt_password = "{password_of(user)}"\n')
        (folder / "secrets.toml").chmod(0o600)
        return folder

    def client(self, user):
        return Connection(Broker("localhost", self.port, True), self.admit(self.folder / user, user), user)

    def _try_start(self):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", self.port))
            except OSError:
                return False
        settings = self._settings.replace("/etc/mosquitto", str(self.folder))
        settings = settings.replace("listener 8883", f"listener {self.port} 127.0.0.1")
        path, log = self.folder / "mosquitto.conf", self.folder / "log"
        path.write_text(f"user {getpass.getuser()}\npersistence_location {self.folder}/\n{settings}")
        with log.open("w") as output:
            self._process = subprocess.Popen(["mosquitto", "-c", path], stderr=output)
        eventually(lambda: " running" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None or "in use" in log.read_text(), log.read_text()
        return self._process.poll() is None
