"""Putting long messages together again. Parts are kept in memory: if one is lost, all are asked for again."""

import hashlib

from host.collect.received import MOST_WHOLE_BYTES, Malformed, Part

# Of the whole fleet, with an allowance for each part's own keep.
MOST_HELD_BYTES, _KEEP_BYTES = 2 * MOST_WHOLE_BYTES, 500


class Parts:
    def __init__(self) -> None:
        # By node and digest, the one added to longest ago first.
        self._texts: dict[tuple[str, str], dict[int, str]] = {}
        self._held_bytes = 0

    def add(self, name: str, part: Part) -> bytes | None:
        """The whole message, if this completes it."""
        key = name, part.digest
        texts = self._texts[key] = self._texts.pop(key, {})
        if part.part not in texts:
            texts[part.part] = part.text
            self._held_bytes += len(part.text) + _KEEP_BYTES
        if len(texts) < part.parts:
            while self._held_bytes > MOST_HELD_BYTES:
                self._drop(next(iter(self._texts)))
            return None
        self._drop(key)
        whole = "".join(texts[number] for number in sorted(texts)).encode()
        if hashlib.sha256(whole).hexdigest()[:16] != part.digest:
            raise Malformed("its parts do not make up the message that they name")
        return whole

    def _drop(self, key: tuple[str, str]) -> None:
        self._held_bytes -= sum(len(text) + _KEEP_BYTES for text in self._texts.pop(key).values())
