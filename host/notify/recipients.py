"""Sending a message through Apprise. A URL holds passwords and tokens, so no part of one is ever shown."""

import copy
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from edge.contracts.errors import PolarpulseError
from host.notify.notices import Message
from host.store.folders import printable

# A message that is taken after the wait for an answer has ended would be sent again.
_ANSWER_TIMEOUT_S = 30.0
_SHORTEST_SECRET = 4


class NotSent(PolarpulseError):
    """The service did not take the message."""


@dataclass(frozen=True)
class Recipient:
    # The same from one start to the next, and too short to give the URL away.
    id: str
    # Such as "URL 2 (mailtos://)".
    label: str
    url: str = field(repr=False)
    service: Any = field(repr=False)

    @property
    def most_characters(self) -> int:
        return int(self.service.body_maxlen)

    def send(self, message: Message) -> None:
        import apprise

        # An SMS has no title, which would be put before the body and push its end out.
        title = message.title[: self.service.title_maxlen]
        with apprise.Apprise(self.service).notify(
            message.body, title, message.severity, apprise.NotifyFormat.TEXT
        ) as result:
            if not result:
                cause = next((entry.message for entry in result.logs()), "it did not answer")
                cause = self._without_secrets(cause).rstrip(".")
                raise NotSent(f"{self.label}: {cause}; check the service, and the URL's host and password")

    def _without_secrets(self, text: str) -> str:
        words = re.split(r"[/:@?&=,#]", self.url.partition("://")[2])
        forms = {form for word in words for form in (word, unquote(word)) if len(form) >= _SHORTEST_SECRET}
        for form in sorted(forms, key=len, reverse=True):
            text = re.sub(re.escape(form), "...", text, flags=re.IGNORECASE)
        return printable(text)[:300]


def recipients_of(urls: Sequence[str]) -> list[Recipient]:
    """One for each address in each URL, so that an address that fails has the others told nothing twice."""
    if not urls:
        return []
    import apprise

    # On the caller's thread, under the sockets' own timeouts: services that hang would fill Apprise's pool.
    asset = apprise.AppriseAsset(
        app_id="polarpulse", app_desc="polarpulse", async_mode=False, service_timeout=0
    )
    recipients = []
    for number, url in enumerate(dict.fromkeys(map(str.strip, urls)), start=1):
        scheme = re.match(r"\w{1,20}://", url)
        label = f"notification URL {number}" + (f" ({scheme[0]})" if scheme else "")
        service: Any = apprise.Apprise.instantiate(url, asset)
        if service is None:
            raise PolarpulseError(
                f"{label} is not one that Apprise takes; write it as mailtos://USER:PASSWORD@HOST?to=ADDRESS "
                "or jsons://HOST/PATH, with %40 for an @ and %2F for a / in a password"
            )
        service.socket_read_timeout = max(service.socket_read_timeout, _ANSWER_TIMEOUT_S)
        targets = getattr(service, "targets", None)
        several = targets if isinstance(targets, list) and len(targets) > 1 else []
        for place, target in enumerate(several, start=1):
            alone = copy.copy(service)
            alone.targets = [target]
            recipients.append(Recipient(_digest(url, target), f"{label}, address {place}", url, alone))
        if not several:
            recipients.append(Recipient(_digest(url), label, url, service))
    return list({one.id: one for one in recipients}.values())


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]
