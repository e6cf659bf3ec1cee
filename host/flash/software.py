"""A build as the host knows it: the files of its wheels, and a listing of each that it has sent out."""

import gzip
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from edge.contracts.archives import unzip
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.updates.signing import config_folder
from edge.updates.software.builds import Listing, build_id, is_part_of_build, listing_of
from host.flash.wheels import MAX_WHEEL_BYTES, OperatingSystem, reading_wheel, system_named

# Of a wheel's NAME.data folder, only these parts are installed among the packages.
_DATA = re.compile(r"[^/]+\.data/(?:(?:purelib|platlib)/(?P<name>.+)|.*)")


@dataclass(frozen=True)
class Build:
    files: dict[str, bytes]

    @classmethod
    def of(cls, wheels: list[Path]) -> "Build":
        files = {}
        for wheel in wheels:
            with reading_wheel(wheel):
                members = unzip(wheel.read_bytes(), MAX_WHEEL_BYTES, r".*[^/]")
            for member, content in members.items():
                name = data["name"] if (data := _DATA.fullmatch(member)) else member
                if name and is_part_of_build(name):
                    files[name] = content
        return cls(files)

    def remember(self, system: OperatingSystem) -> None:
        """Over the air a buoy gives only its build's id, and the host must know the rest."""
        listing = listing_of(self.files)
        text = json.dumps({"system": system.name, "files": listing})
        write_atomically(_path(build_id(listing)), gzip.compress(text.encode()))


def recall(build: str) -> tuple[OperatingSystem, Listing]:
    try:
        known = json.loads(gzip.decompress(_path(build).read_bytes()))
        return system_named(known["system"]), known["files"]
    except (OSError, EOFError, zlib.error, ValueError, KeyError):
        raise PolarpulseError(
            f"it runs build {build}, which this computer did not flash or send; copy {_path(build)} from the "
            "one that did, or upgrade it by ssh://"
        ) from None


def _path(build: str) -> Path:
    # The id may come from a broker.
    return config_folder() / "builds" / f"{re.sub('[^0-9a-f]', '', build)}.json.gz"
