"""Taking Iridium payloads into the store on shore, each once, in the folder of the buoy that sent it."""

import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.satellite import SbdAlert, SbdMessage, SbdMetadataPart
from edge.contracts.settings import NODE_NAME, buoy_names, is_ashore
from edge.links.iridium.sbd import name_tag, unpack
from edge.records.satellite import add_messages, read_payloads
from edge.records.schema import UnreachableRecords
from edge.records.shore.folder import buoy_folder
from host.collect.iridium_files import SUFFIXES, GatewayPayload, read_gateway_file
from host.store.folders import SET_ASIDE_FOLDER, UNNAMED, log, set_aside

_Arrivals = list[tuple[GatewayPayload, SbdMessage]]


@dataclass
class PayloadCounts:
    stored: int = 0
    duplicates: int = 0
    set_aside: int = 0
    # For a fault of the store, such as a full disk. Their files are read again.
    not_stored: int = 0
    # The folders that may have a new alert.
    urgent: set[str] = field(default_factory=set, compare=False)


def collect_payloads(store: Path, paths: Iterable[Path], seen: set[object] | None = None) -> PayloadCounts:
    """`paths` are files, or folders of them. Give the same `seen` each time to read only what has changed."""
    collected, seen = PayloadCounts(), set() if seen is None else seen
    store.mkdir(parents=True, exist_ok=True)

    def refuse(delivery: GatewayPayload, reason: str) -> None:
        with suppress(OSError):
            set_aside(store, delivery.source, delivery.payload, reason)
        log(f"{delivery.source}: set aside: {reason}")
        collected.set_aside += 1

    batches: dict[str, _Arrivals] = defaultdict(list)
    read: list[object] = []
    for delivery in _deliveries(paths, seen, read):
        try:
            if delivery.fault:
                raise ValueError(delivery.fault)
            tag, message = unpack(delivery.payload)
            if isinstance(message, SbdMetadataPart) and not re.fullmatch(NODE_NAME, message.node_name):
                raise ValueError(f"{message.node_name!r:.80} cannot be a node's name")
        except ValueError as error:
            refuse(delivery, str(error))
            continue
        batches[tag].append((delivery, message))

    names: dict[str, set[str]] = defaultdict(set)
    for name in buoy_names(store):
        names[name_tag(name)].add(name)
    for tag, batch in batches.items():
        names[tag] |= {one.node_name for _, one in batch if isinstance(one, SbdMetadataPart)}
        try:
            stored = _store(store, tag, names[tag], batch)
        except (UnreachableRecords, OSError) as error:
            log(f"{error}; {len(batch)} Iridium payloads wait in their files")
            collected.not_stored += len(batch)
            read.clear()
        except PolarpulseError as error:
            for delivery, _ in batch:
                refuse(delivery, str(error))
            # The fault is the store's, so these files are worth another look.
            read.clear()
        else:
            collected.stored += stored
            if stored and any(isinstance(one, SbdAlert) for _, one in batch):
                collected.urgent.add(next(iter(names[tag]), UNNAMED.format(tag=tag)))
            collected.duplicates += len(batch) - stored
    # MQTT may have given a name too.
    for tag, known in names.items():
        if len(known) == 1:
            with suppress(PolarpulseError, OSError):
                _adopt(store, tag, *known)
    seen.update(read)
    return collected


def _deliveries(paths: Iterable[Path], seen: set[object], read: list[object]) -> Iterator[GatewayPayload]:
    for path in map(Path, paths):
        if not path.exists():
            raise PolarpulseError(f"{path}: no such file or folder of Iridium payloads")
        for file in _files_in(path) if path.is_dir() else [path]:
            try:
                status = file.stat()
                if (state := (file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)) not in seen:
                    read.append(state)
                    yield from read_gateway_file(file)
            except OSError as error:
                yield GatewayPayload(str(file), b"", fault=f"it cannot be read: {error.strerror}")


def _files_in(folder: Path) -> Iterator[Path]:
    """What is hidden may be half written. The store may lie within, and holds what was set aside."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from () if entry.is_symlink() or entry.name == SET_ASIDE_FOLDER else _files_in(entry)
        elif entry.suffix.lower() in SUFFIXES:
            yield entry


def _store(store: Path, tag: str, names: set[str], batch: _Arrivals) -> int:
    if len(names) > 1:
        raise PolarpulseError(f"{' and '.join(sorted(names))} share the tag {tag}; rename one of these nodes")
    now_s = time.time()
    arrivals = (
        (one.payload, int(one.received.timestamp() if one.received else now_s), message)
        for one, message in batch
    )
    folder = buoy_folder(store, next(iter(names), UNNAMED.format(tag=tag)))
    if names:
        _adopt(store, tag, folder.name)
    return add_messages(folder, arrivals)


def _adopt(store: Path, tag: str, name: str) -> None:
    """Move in what came before the buoy's name was known. If this is cut short, the next call ends it."""
    unnamed = store / UNNAMED.format(tag=tag)
    if unnamed.is_dir() and is_ashore(store / name):
        earlier = [(payload, time_s, unpack(payload)[1]) for payload, time_s in read_payloads(unnamed)]
        add_messages(store / name, earlier)
        shutil.rmtree(unnamed)
