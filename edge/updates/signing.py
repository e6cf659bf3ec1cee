"""Signed updates, and the count by which a node takes each at most once. No clock is consulted.

An offer names its node, the node's epoch and a counter, and the node takes only a counter above its last.
A count that is lost or damaged begins a new, random epoch, which voids everything signed before.
"""

import hashlib
import secrets
import time
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field, ValidationError

from edge.contracts.documents import StrictModel
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.links import LINKS_FOLDER, OWNER_KEY_FILE
from edge.updates.signing_keys import parse_public_key

COUNT_FILE = "update-count"
MOST_UPDATE_BYTES = 16_000_000
# Keeps a signature from meaning anything to another use of the same key.
_CONTEXT = b"polarpulse update 1\n"
_SIGNATURE_BYTES = 64


class Offer(StrictModel):
    node: str
    epoch: str
    counter: int = Field(ge=1)
    kind: Literal["model", "configuration", "rollback"]
    # Of the content, which travels apart.
    size: int = Field(ge=0, le=MOST_UPDATE_BYTES)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class Count(StrictModel):
    # Empty until the count is first lost, so that a node can be addressed before it was ever heard.
    epoch: str = ""
    counter: int = Field(default=0, ge=0)


def sign_offer(offer: Offer, key: Ed25519PrivateKey) -> bytes:
    text = offer.model_dump_json().encode()
    return key.sign(_CONTEXT + text) + text


def verify_offer(node: Path, name: str, signed: bytes) -> Offer:
    """Raises unless the owner signed it, for this node, and it is newer than all that were taken."""
    key_file = node / OWNER_KEY_FILE
    if not key_file.is_file():
        raise PolarpulseError(f"the node has no {OWNER_KEY_FILE}, so it takes no update over the air")
    signature, text = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
    try:
        parse_public_key(key_file.read_bytes(), key_file).verify(signature, _CONTEXT + text)
        offer = Offer.model_validate_json(text)
    except InvalidSignature:
        raise PolarpulseError(
            f"it is unsigned, altered, or signed with another key than the node's {OWNER_KEY_FILE}"
        ) from None
    except ValidationError:
        raise PolarpulseError("the node's polarpulse is too old to understand it") from None
    count = read_count(node)
    if offer.node != name:
        raise PolarpulseError(f"it is addressed to {offer.node}, not to {name}")
    if offer.epoch != count.epoch:
        raise PolarpulseError("it was signed before the node lost its count of updates; send it again")
    if offer.counter <= count.counter:
        raise PolarpulseError("it is a replay, or older than the node's last update; send it again")
    return offer


def claimed_size(signed: bytes) -> int:
    """Unverified, and so good only for clearing the content away."""
    try:
        return Offer.model_validate_json(signed[_SIGNATURE_BYTES:]).size
    except ValidationError:
        return 0


def spend_offer(node: Path, offer: Offer, content: bytes) -> None:
    """Check the content, and see that the offer is never taken again. Call it before acting on it."""
    if hashlib.sha256(content).hexdigest() != offer.sha256:
        raise PolarpulseError("its content is not what was signed; send it again")
    _write_count(node, Count(epoch=offer.epoch, counter=offer.counter))


def raise_count(node: Path, epoch: str, counter: int) -> None:
    """To what the shore remembers, which is more after a restore. That lets no offer in, so anyone may."""
    count = read_count(node)
    if epoch == count.epoch and counter > count.counter:
        _write_count(node, Count(epoch=epoch, counter=counter))


def trust_owner(node: Path, public_key: bytes) -> None:
    """Let a new node take what this key signs from now on."""
    parse_public_key(public_key, "the owner's key")
    if not (node / LINKS_FOLDER / COUNT_FILE).exists():
        # Hosts count up from their time too, so a rewritten card refuses what its predecessor was sent.
        _write_count(node, Count(counter=counter_now()))
    write_atomically(node / OWNER_KEY_FILE, public_key)


def counter_now() -> int:
    return time.time_ns() // 1_000_000


def read_count(node: Path) -> Count:
    try:
        digest, _, text = (node / LINKS_FOLDER / COUNT_FILE).read_bytes().partition(b" ")
        if digest.decode() == hashlib.sha256(text).hexdigest():
            return Count.model_validate_json(text)
    except (OSError, ValueError):
        pass
    count = Count(epoch=secrets.token_hex(16))
    _write_count(node, count)
    return count


def _write_count(node: Path, count: Count) -> None:
    # With a checksum, as one flipped bit could lower the counter.
    text = count.model_dump_json()
    line = f"{hashlib.sha256(text.encode()).hexdigest()} {text}"
    write_atomically(node / LINKS_FOLDER / COUNT_FILE, line.encode())
