"""Ed25519 signatures on updates, the owner's key pair, and protection against replay without a clock.

A signed update names its node, the node's epoch and a counter, and the node accepts only a counter above its
last. A lost or damaged counter begins a new, random epoch, which voids everything signed before.
"""

import hashlib
import os
import secrets
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import typer
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field, ValidationError

from edge.contracts.documents import StrictModel
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.links import LINKS_FOLDER, OWNER_KEY_FILE

COUNT_FILE = "update-count"
_COUNTER_PATH = f"{LINKS_FOLDER}/{COUNT_FILE}"
MAX_UPDATE_BYTES = 16_000_000
# Keeps a signature from meaning anything to another use of the same key.
_CONTEXT = b"polarpulse update 1\n"
_SIGNATURE_BYTES = 64
PRIVATE_KEY_FILE = "owner.key"


class SignedUpdate(StrictModel):
    node: str
    epoch: str
    counter: int = Field(ge=1)
    kind: Literal["model", "configuration", "rollback", "software"]
    # Of the content, which travels apart.
    size: int = Field(ge=0, le=MAX_UPDATE_BYTES)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class ReplayCounter(StrictModel):
    # Empty until the counter is first lost, so that a node can be addressed before it was ever heard.
    epoch: str = ""
    counter: int = Field(default=0, ge=0)

    def pack(self) -> bytes:
        """With a checksum, as one flipped bit could lower the counter."""
        text = self.model_dump_json()
        return f"{hashlib.sha256(text.encode()).hexdigest()} {text}".encode()


def sign_update(update: SignedUpdate, key: Ed25519PrivateKey) -> bytes:
    text = update.model_dump_json().encode()
    return key.sign(_CONTEXT + text) + text


def verify_update(node: Path, name: str, signed: bytes) -> SignedUpdate:
    """Raises unless the owner signed it, for this node, and it is newer than all that were accepted."""
    key_file = node / OWNER_KEY_FILE
    if not key_file.is_file():
        raise PolarpulseError(f"the node has no {OWNER_KEY_FILE}, so it takes no update over the air")
    signature, text = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
    try:
        parse_public_key(key_file.read_bytes(), key_file).verify(signature, _CONTEXT + text)
        update = SignedUpdate.model_validate_json(text)
    except InvalidSignature:
        raise PolarpulseError(
            f"it is unsigned, altered, or signed with another key than the node's {OWNER_KEY_FILE}"
        ) from None
    except ValidationError:
        raise PolarpulseError("the node's polarpulse is too old to understand it") from None
    last = read_counter(node)
    if update.node != name:
        raise PolarpulseError(f"it is addressed to {update.node}, not to {name}")
    if update.epoch != last.epoch:
        raise PolarpulseError("it was signed before the node lost its count of updates; send it again")
    if update.counter <= last.counter:
        raise PolarpulseError("it is a replay, or older than the node's last update; send it again")
    return update


def claimed_size(signed: bytes) -> int:
    """Unverified, so use it only to delete the content."""
    try:
        return SignedUpdate.model_validate_json(signed[_SIGNATURE_BYTES:]).size
    except ValidationError:
        return 0


def consume_update(node: Path, update: SignedUpdate, content: bytes) -> None:
    """Check the content, and see that the update is never accepted again. Call it before installing."""
    if hashlib.sha256(content).hexdigest() != update.sha256:
        raise PolarpulseError("its content is not what was signed; send it again")
    write_atomically(node / _COUNTER_PATH, ReplayCounter(epoch=update.epoch, counter=update.counter).pack())


def raise_counter(node: Path, epoch: str, counter: int) -> None:
    """To the shore's value, which is higher after a restore. It admits no update, so needs no signature."""
    last = read_counter(node)
    if epoch == last.epoch and counter > last.counter:
        write_atomically(node / _COUNTER_PATH, ReplayCounter(epoch=epoch, counter=counter).pack())


def trust_files(public_key: bytes) -> dict[str, bytes]:
    """The files that make a new node accept what this key signs from now on."""
    parse_public_key(public_key, "the owner's key")
    # Hosts count up from their time too, so a rewritten card refuses what its predecessor was sent.
    return {_COUNTER_PATH: ReplayCounter(counter=counter_now()).pack(), OWNER_KEY_FILE: public_key}


def trust_owner(node: Path, public_key: bytes) -> None:
    for name, content in trust_files(public_key).items():
        if name != _COUNTER_PATH or not (node / name).exists():
            write_atomically(node / name, content)


def counter_now() -> int:
    return time.time_ns() // 1_000_000


def read_counter(node: Path) -> ReplayCounter:
    try:
        digest, _, text = (node / _COUNTER_PATH).read_bytes().partition(b" ")
        if digest.decode() == hashlib.sha256(text).hexdigest():
            return ReplayCounter.model_validate_json(text)
    except (OSError, ValueError):
        pass
    last = ReplayCounter(epoch=secrets.token_hex(16))
    write_atomically(node / _COUNTER_PATH, last.pack())
    return last


def config_folder() -> Path:
    return Path(os.environ.get("POLARPULSE_CONFIG") or typer.get_app_dir("polarpulse"))


def owner_private_key() -> Ed25519PrivateKey:
    """Made on first use."""
    path = config_folder() / PRIVATE_KEY_FILE
    if not path.exists():
        _make_key(path)
    key = None
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    if not isinstance(key, Ed25519PrivateKey):
        raise PolarpulseError(f"{path}: is not an unencrypted Ed25519 key in PEM; restore it from a backup")
    return key


def owner_public_key() -> bytes:
    """As PEM: the content of a node's owner.pub."""
    return as_pem(owner_private_key().public_key())


def parse_public_key(pem: bytes, source: object) -> Ed25519PublicKey:
    key = None
    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(pem)
    if not isinstance(key, Ed25519PublicKey):
        raise PolarpulseError(
            f"{source}: is not an Ed25519 public key in PEM; use the owner's {OWNER_KEY_FILE}"
        )
    return key


def as_pem(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def _make_key(path: Path) -> None:
    key = Ed25519PrivateKey.generate()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A temporary file is its owner's alone. Linking it fails if another process made a key meanwhile.
    with tempfile.NamedTemporaryFile(dir=path.parent) as scratch, suppress(FileExistsError):
        plain = serialization.NoEncryption()
        scratch.write(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, plain))
        scratch.flush()
        os.fsync(scratch.fileno())
        os.link(scratch.name, path)
        write_atomically(path.with_name(OWNER_KEY_FILE), as_pem(key.public_key()))
