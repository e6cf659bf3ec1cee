"""Payloads out of the files in which Iridium's gateways deliver them. A file's suffix says what it is."""

import csv
import email
import email.policy
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

MAX_FILE_BYTES = 64 << 20
_BINARY, _TEXT = (".sbd", ".bin"), (".hex", ".txt")
SUFFIXES = (*_BINARY, ".eml", ".csv", *_TEXT)

_MAIL_DATA = re.compile(r"^Data:(.*)$", re.MULTILINE)
_MAIL_TIME = re.compile(r"^Transmit Time: *(\S+)", re.MULTILINE)
_MAIL_HEADING = re.compile(r"^(IMEI|MOMSN):", re.MULTILINE)


class GatewayPayload(NamedTuple):
    source: str
    payload: bytes
    received: datetime | None = None
    # Why there is no payload. `payload` is then what stood in its place.
    fault: str | None = None


def read_gateway_file(path: Path) -> Iterator[GatewayPayload]:
    """An empty payload is a modem's look into its mailbox, and is left out."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    suffix, name = path.suffix.lower(), str(path)
    try:
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES >> 20} MB; split it")
        if suffix in _BINARY:
            found: Iterator[GatewayPayload] = iter([GatewayPayload(name, content)])
        elif suffix == ".eml":
            found = _in_mail(name, content)
        elif suffix == ".csv":
            found = _in_export(name, content.decode("utf-8-sig", "replace"))
        elif suffix in _TEXT:
            found = _in_text(name, content.decode("utf-8-sig", "replace"))
        else:
            raise ValueError(f"its name must end in {', '.join(SUFFIXES)}, which says what it holds")
        yield from (one for one in found if one.payload)
    except (ValueError, LookupError, csv.Error) as error:
        yield GatewayPayload(name, content, fault=str(error))


def _from_hex(source: str, text: str, received: datetime | None = None) -> GatewayPayload:
    try:
        return GatewayPayload(source, bytes.fromhex(text.strip().lower().removeprefix("0x")), received)
    except ValueError:
        return GatewayPayload(source, text.encode(), fault="it is not pairs of hex digits")


def _in_text(name: str, text: str) -> Iterator[GatewayPayload]:
    """A payload in hex on each line, or the text of RockBLOCK's e-mails."""
    if not _MAIL_HEADING.search(text):
        for number, line in enumerate(text.splitlines(), start=1):
            yield _from_hex(f"{name}, line {number}", line.partition("#")[0])
        return
    for mail in re.split(r"^IMEI:", text, flags=re.MULTILINE):
        for data in _MAIL_DATA.findall(mail):
            yield _from_hex(name, data, next(map(_time, _MAIL_TIME.findall(mail)), None))


def _in_mail(name: str, content: bytes) -> Iterator[GatewayPayload]:
    """Iridium's own gateway attaches the payload. RockBLOCK's also spells it out."""
    mail = email.message_from_bytes(content, policy=email.policy.default)
    sent: datetime | None = getattr(mail["Date"], "datetime", None)
    attached = [part for part in mail.walk() if (part.get_filename() or "").lower().endswith(_BINARY)]
    for part in attached:
        if isinstance(payload := part.get_payload(decode=True), bytes):
            yield GatewayPayload(name, payload, sent and sent.replace(tzinfo=sent.tzinfo or UTC))
    if not attached:
        body = mail.get_body(("plain",))
        if not _MAIL_HEADING.search(text := body.get_content() if body else ""):
            raise ValueError("it has no .sbd attachment, and is not a gateway's e-mail")
        yield from _in_text(name, text)


def _in_export(name: str, text: str) -> Iterator[GatewayPayload]:
    """Of RockBLOCK's list of messages, also after a spreadsheet has saved it."""
    lines = re.split(r"\r\n?|\n", text)
    heading = re.compile(r"""(?:^|([,;\t]))[ "]*payload[ "]*(?:([,;\t])|$)""", re.IGNORECASE)
    first, found = next(
        ((at, hit) for at, line in enumerate(lines) if (hit := heading.search(line))), (0, None)
    )
    if not found:
        raise ValueError("it has no column 'Payload', as RockBLOCK's export of messages has")
    rows = csv.reader(lines[first:], delimiter=found[1] or found[2] or ",", skipinitialspace=True)
    names = [cell.strip().lower() for cell in next(rows)]
    for cells in rows:
        row = dict(zip(names, map(str.strip, cells), strict=False))
        # The others went to the buoy.
        if row.get("direction", "MO").upper() != "MT":
            source = f"{name}, line {first + rows.line_num}"
            yield _from_hex(source, row.get("payload", ""), _time(row.get("date time (utc)", "")))


def _time(text: str) -> datetime | None:
    """As a gateway writes it. A spreadsheet's 01/02/2026 could be either day, and is not guessed at."""
    with suppress(ValueError):
        return datetime.strptime(text, "%d/%b/%Y %H:%M:%S").replace(tzinfo=UTC)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    return None
