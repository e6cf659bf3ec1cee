"""A real sshd on loopback, with keys and configuration of its own. Nothing in ~/.ssh is read or written."""

import getpass
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.programs import need


@dataclass(frozen=True)
class Sshd:
    folder: Path
    port: int
    # For commands that should reach it: its `ssh` comes first on the PATH.
    environment: dict

    def address(self, node, host="buoy"):
        """Only "buoy" has a known host key; "stranger" is the same server without one."""
        return f"ssh://{getpass.getuser()}@{host}:{self.port}{node}"


@contextmanager
def running_sshd(folder):
    client = need("ssh", "sshd", "ssh-keygen")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"buoy {(folder / 'host_key.pub').read_text()}")
    (folder / "ssh_config").write_text(
        "Host buoy\n HostKeyAlias buoy\n"
        "Host *\n HostName 127.0.0.1\n BatchMode yes\n StrictHostKeyChecking yes\n IdentityAgent none\n"
        f" IdentitiesOnly yes\n IdentityFile {folder}/user_key\n UserKnownHostsFile {folder}/known_hosts\n"
        " GlobalKnownHostsFile none\n KexAlgorithms curve25519-sha256\n"
    )
    # OpenSSH finds ~/.ssh through the password file, so changing HOME would not keep it out.
    wrapper = folder / "bin" / "ssh"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([client, "-F", f"{folder}/ssh_config"])} "$@"\n')
    wrapper.chmod(0o755)
    server, port = _listening(folder)
    try:
        environment = {
            "PATH": f"{wrapper.parent}:{os.environ['PATH']}",
            "XDG_DATA_HOME": str(folder / "data"),
        }
        yield Sshd(folder, port, environment)
    finally:
        server.terminate()
        server.wait()


def _listening(folder):
    """Another process may take the free port first, so there are several tries."""
    for _ in range(5):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nPidFile {folder}/pid\n"
            f"AuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\nPermitUserRC no\n"
            # Without PAM, sshd refuses an account that has no password at all, as in most containers.
            f"UsePAM {'yes' if os.geteuid() == 0 else 'no'}\nAuthenticationMethods publickey\n"
            f"SetEnv PATH={Path(sys.executable).parent}:/usr/bin:/bin HOME={folder}\n"
        )
        server = subprocess.Popen([need("sshd"), "-D", "-f", folder / "sshd_config", "-E", folder / "log"])
        deadline = time.monotonic() + 120
        while server.poll() is None and time.monotonic() < deadline:
            if (folder / "pid").exists():
                return server, port
            time.sleep(0.01)
        server.kill()
        server.wait()
    raise AssertionError((folder / "log").read_text())
