from typing import Final

class FrameDecoder:
    length: Final[int]
    channels: Final[int]

    def __init__(self, layout: object) -> None:
        """`layout` is an edge.acquire.chips.driver.FrameLayout."""

    def unpack(self, frame: bytes, only_new: bool = False) -> tuple[int, list[int]]:
        """A frame's status, and its samples if it is good."""
