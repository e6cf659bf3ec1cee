"""The `[[links]]` tables of links that leave by a serial port."""

from pydantic import Field, field_validator

from edge.contracts.documents import StrictModel


class _SerialLink(StrictModel):
    to: str

    @field_validator("to")
    @classmethod
    def _check_port(cls, to: str) -> str:
        scheme, _, port = to.partition("://")
        if not port.startswith("/") or not port.isprintable():
            raise ValueError(f"give the serial port's whole path, as in {scheme}:///dev/ttyUSB0")
        return to

    @property
    def port(self) -> str:
        return self.to.partition("://")[2]


class IridiumSettings(_SerialLink):
    baud: int = Field(default=19_200, ge=300, le=115_200)
    # How much time a summary covers.
    every_s: float = Field(default=3600.0, ge=1, le=86_400)
    # In any 24 hours. The least leaves room for the longest message beside what is kept for alerts.
    bytes_per_day: int = Field(default=4000, ge=500)


class NmeaSettings(_SerialLink):
    baud: int = Field(default=4800, ge=300, le=921_600)
    # Speak only when asked, as a logger that sleeps or shares the line needs.
    polled: bool = False
