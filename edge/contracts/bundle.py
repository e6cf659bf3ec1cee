"""NAME.pulsemodel: a zip of a manifest and the members that it lists by SHA-256."""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from edge.contracts.archives import TooLargeError, unzip
from edge.contracts.documents import parse_json, validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.manifest import FORMAT_VERSION, BaseManifest, Manifest
from edge.contracts.optics import Optics, contradict

SUFFIX = ".pulsemodel"
MANIFEST = "manifest.json"
INT8_MODEL = "model.tflite"
SELF_TEST = "selftest.npz"
MAX_BUNDLE_BYTES = 64 << 20
_MODEL_OF_KIND = {
    "pulse": "a model of pulses, for a node or `host classify`",
    "taos": "a model of scattering patterns, for `host taos`",
    "defocus": "a detector of defocused particles, for `host defocus`",
}

M = TypeVar("M", bound=BaseManifest)
# A model whose range of heights starts and ends below these has not seen counts.
_LOG2_VOLTS = (-6, 6)


@dataclass(frozen=True)
class Archive(Generic[M]):
    """A bundle of any kind whose members match its manifest. Nothing in it is ever unpacked onto disk."""

    source: str
    model_id: str
    manifest: M
    members: Mapping[str, bytes]
    packed: bytes

    def member(self, name: str) -> bytes:
        if name not in self.members:
            raise PolarpulseError(f"{self.source}: the bundle has no {name}")
        return self.members[name]


@dataclass(frozen=True)
class Bundle(Archive[Manifest]):
    """A bundle of the kind `pulse`, which is the only one that nodes take."""

    def require_fit(self, instrument: Instrument) -> None:
        """Refuse an instrument whose pulses mean something else than those the model was trained on."""
        difference = optical_difference(self.manifest.instrument, instrument)
        if difference:
            raise PolarpulseError(
                f"{self.source}: made for another instrument: it was trained on "
                f"'{self.manifest.instrument.name}' with {difference[0]}, but '{instrument.name}' has "
                f"{difference[1]}"
            )
        if _takes_volts_for_counts(self.manifest, instrument):
            raise PolarpulseError(
                f"{self.source}: was trained on small fractions with no unit, probably volts, but these "
                'are ADC counts; train with unit = "V" in the instrument, and give the node units_per_count'
            )


def _takes_volts_for_counts(manifest: Manifest, offered: Instrument) -> bool:
    """Only integer samples have rails so far apart, and no converter resolves pulses so far below a count."""
    trained, (lowest, highest) = manifest.instrument, manifest.rejection.log2_height
    is_unscaled = all(each.unit == "count" and each.units_per_count == 1 for each in (trained, offered))
    low, high = offered.clip_counts or (0, 0)
    is_tiny = lowest < _LOG2_VOLTS[0] and highest < _LOG2_VOLTS[1]
    return is_unscaled and trained.clip_counts is None and high - low >= 255 and is_tiny


def optical_difference(trained: Instrument, offered: Instrument) -> tuple[str, str] | None:
    if trained.channels != offered.channels:
        return f"channels {list(trained.channels)}", f"channels {list(offered.channels)}"
    for key in Optics.model_fields:
        theirs, ours = getattr(trained.optics, key), getattr(offered.optics, key)
        if contradict(key, theirs, ours):
            return f"optics.{key} = {json.dumps(theirs)}", f"optics.{key} = {json.dumps(ours)}"
    if unit_factor(offered.unit, trained.unit) is None:
        return f"unit '{trained.unit}'", f"unit '{offered.unit}'; set unit and units_per_count to convert"
    if {trained.trigger.polarity, offered.trigger.polarity} == {"positive", "negative"}:
        return f"{trained.trigger.polarity} pulses", f"{offered.trigger.polarity} pulses"
    return None


def pack_bundle(manifest: BaseManifest, members: Mapping[str, bytes]) -> bytes:
    """The same manifest and members always give the same bytes."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(members.items())}
    listing = manifest.model_copy(update={"members": hashes}).model_dump_json(indent=1).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in [(MANIFEST, listing), *sorted(members.items())]:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def read_bundle(path: Path) -> Bundle:
    return unpack_bundle(read_packed(path), str(path))


def read_packed(path: Path) -> bytes:
    """No more of the file than shows that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BUNDLE_BYTES + 1)
    except OSError as error:
        raise PolarpulseError(f"{path}: {error.strerror}") from None


def unpack_bundle(packed: bytes, source: str) -> Bundle:
    return Bundle(**vars(unpack_archive(packed, source, Manifest)))


def unpack_archive(packed: bytes, source: str, schema: type[M]) -> Archive[M]:
    """Refuses a bundle of another kind than `schema` describes."""
    members = _unzip(packed, source)
    if MANIFEST not in members:
        raise PolarpulseError(f"{source}: not a model bundle: it has no {MANIFEST}")
    listing = members.pop(MANIFEST)
    manifest = _parse_manifest(listing, source, schema)
    for name in sorted({*members, *manifest.members}):
        if name not in members or hashlib.sha256(members[name]).hexdigest() != manifest.members.get(name):
            raise PolarpulseError(f"{source}: the bundle is damaged: {name!r} does not match its manifest")
    return Archive(source, hashlib.sha256(listing).hexdigest()[:16], manifest, members, packed)


def _unzip(packed: bytes, source: str) -> dict[str, bytes]:
    if len(packed) > MAX_BUNDLE_BYTES:
        raise PolarpulseError(f"{source}: larger than the {MAX_BUNDLE_BYTES >> 20} MB allowed for a bundle")
    try:
        return unzip(packed, MAX_BUNDLE_BYTES)
    except TooLargeError as error:
        raise PolarpulseError(f"{source}: {error}") from None
    except ValueError as error:
        raise PolarpulseError(f"{source}: damaged, cut short or not a model bundle ({error})") from None


def _parse_manifest(listing: bytes, source: str, schema: type[M]) -> M:
    try:
        table = dict(parse_json(listing))
    except (TypeError, ValueError) as error:
        raise PolarpulseError(f"{source}: the bundle is damaged: {MANIFEST}: {error}") from None
    version = table.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise PolarpulseError(
            f"{source}: bundle format {version} is newer than this polarpulse reads ({FORMAT_VERSION}); "
            "upgrade it first, on a buoy with `host upgrade`"
        )
    found, wanted = str(table.get("kind", "pulse")), schema.model_fields["kind"].default
    if found != wanted:
        what = _MODEL_OF_KIND.get(found, "which this polarpulse does not know")
        raise PolarpulseError(
            f"{source}: a bundle of kind {found!r:.40}, {what}; this needs one of kind '{wanted}'"
        )
    return validate(schema, table, f"{source}: {MANIFEST}")
