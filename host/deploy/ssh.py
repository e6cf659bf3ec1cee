"""Reaching a node through the user's own OpenSSH, with its configuration, keys and host-key checks."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from subprocess import PIPE
from typing import Any

from edge.console import progress
from edge.contracts.bundle import Bundle, unpack_bundle
from edge.contracts.errors import PolarpulseError
from edge.updates import rpc
from edge.updates.configuration import Configuration
from edge.updates.install import InstallResult, UpdateKind

SCHEME = "ssh://"
DEFAULT_NODE = "/var/lib/polarpulse/node"
# A connection that has died is given up after five probes at this interval; one that never opens, after four.
PROBE_S = 15
_NOT_FOUND = 127
_ADDRESS = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9a-fA-F:][\w:.%]*)\])"
    r"(?::(?P<port>\d{1,5}))?(?P<path>/.*)?",
    re.ASCII | re.DOTALL,
)


@dataclass(frozen=True)
class SshAddress:
    text: str
    user: str | None
    host: str
    port: int | None
    # The node's folder. It may start with ~/.
    node: str

    @classmethod
    def parse(cls, text: str) -> "SshAddress":
        found = _ADDRESS.fullmatch(text)
        if not found or not 0 < int(found["port"] or 22) < 1 << 16:
            raise PolarpulseError(f"{text}: write it as ssh://[USER@]HOST[:PORT][/FOLDER]")
        path = (found["path"] or "").rstrip("/") or DEFAULT_NODE
        port = int(found["port"]) if found["port"] else None
        node = path[1:] if path.startswith("/~/") else path
        return cls(text, found["user"], found["host"] or found["ipv6"], port, node)

    def command(self, words: Sequence[str]) -> list[str]:
        """The local command that runs these words there, unchanged by the remote shell."""
        if not shutil.which("ssh"):
            raise PolarpulseError(f"{self.text}: needs the `ssh` command; install OpenSSH's client")
        options = (f"ConnectTimeout={4 * PROBE_S}", f"ServerAliveInterval={PROBE_S}", "ServerAliveCountMax=4")
        return [
            *("ssh", "-T", "-C", *(f"-o{option}" for option in options)),
            *(("-l", self.user) if self.user else ()),
            *(("-p", str(self.port)) if self.port else ()),
            *("--", self.host, shlex.join(words)),
        ]


def run_remote(address: SshAddress, words: Sequence[str], stdin: bytes = b"") -> bytes:
    """The standard output of a command there, which must succeed."""
    done = subprocess.run(address.command(words), input=stdin, capture_output=True)
    if done.returncode:
        raise PolarpulseError(f"{address.text}: {_last_line(done.stderr) or f'{words[0]} failed'}")
    return done.stdout


def ask_launcher(address: SshAddress, task: str, stdin: bytes = b"") -> Any:
    """The launcher answers by itself, whatever state the buoy's software is in."""
    if address.node != DEFAULT_NODE:
        raise PolarpulseError(f"{address.text}: software belongs to the whole buoy; leave the folder out")
    # A login script may print anything first.
    answer = run_remote(address, ["edge", "software", task], stdin).strip().rpartition(b"\n")[2]
    try:
        return json.loads(answer)
    except ValueError:
        raise PolarpulseError(f"{address.text}: its answer was cut short; see `edge status` there") from None


def change_software(address: SshAddress, task: str, patch: bytes = b"") -> InstallResult:
    return InstallResult.model_validate(ask_launcher(address, task, patch))


class SshSession:
    """One login, running `edge serve`. The folder's name travels as data and never meets a shell."""

    def __init__(self, address: SshAddress) -> None:
        self.address = address

    def __enter__(self) -> "SshSession":
        with ExitStack() as cleanup:
            self._errors = cleanup.enter_context(tempfile.TemporaryFile())
            command = self.address.command(["edge", "serve"])
            self._ssh = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=self._errors)
            assert self._ssh.stdin
            assert self._ssh.stdout
            self._requests, self._replies = self._ssh.stdin, self._ssh.stdout
            cleanup.callback(self._hang_up)
            greeting = next((line for line in self._replies if line.startswith(rpc.GREETING[:-2])), None)
            if greeting is None:
                raise self._lost_connection_error()
            if greeting != rpc.GREETING:
                raise PolarpulseError(f"{self.address.text}: runs another version of polarpulse; match them")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def ask(
        self, what: str, payload: bytes = b"", advance: rpc.Advance = lambda _: None, **details: Any
    ) -> tuple[rpc.Header, bytes]:
        # A node that refuses early stops reading, and its reason is still to be read.
        with suppress(OSError):
            rpc.send(self._requests, {"ask": what, "node": self.address.node, **details}, payload, advance)
        try:
            reply, content = rpc.receive(self._replies)
            if "error" in reply:
                raise PolarpulseError(reply["error"])
        except EOFError:
            doubt = "; the node runs the old version or the new, whole: see `edge status` there"
            raise self._lost_connection_error(doubt if what == "update" else "") from None
        except PolarpulseError as error:
            raise PolarpulseError(f"{self.address.text}: {error}") from None
        return reply, content

    def update(self, kind: UpdateKind, payload: bytes) -> InstallResult:
        with progress(f"Sending to {self.address.host}", len(payload)) as advance:
            return InstallResult.model_validate(self.ask("update", payload, advance, kind=kind)[0]["outcome"])

    def configuration(self) -> Configuration:
        """node.toml and instrument.toml. No request returns the node's secrets."""
        reply, both = self.ask("configuration")
        return Configuration(both[: reply["settings_bytes"]], both[reply["settings_bytes"] :])

    def model(self) -> Bundle | None:
        packed = self.ask("model")[1]
        return unpack_bundle(packed, f"{self.address.text}: its model") if packed else None

    def _hang_up(self) -> None:
        self._ssh.terminate()
        self._ssh.wait()
        with suppress(OSError):
            self._requests.close()
        self._replies.close()

    def _lost_connection_error(self, advice: str = "") -> PolarpulseError:
        if self._ssh.wait() == _NOT_FOUND:
            return PolarpulseError(
                f"{self.address.text}: has no `edge` on that user's PATH; install it there"
            )
        self._errors.seek(0)
        cause = _last_line(self._errors.read()) or "the connection ended"
        return PolarpulseError(f"{self.address.text}: {cause}{advice}")


def _last_line(errors: bytes) -> str:
    return errors.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")
