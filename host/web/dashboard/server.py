"""Serving the pages, and adding up each buoy's records before anyone asks for them."""

import ipaddress
import logging
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from waitress.server import create_server

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.records.reader import Records
from host.store.rollup_cache import Setups, hourly_sums
from host.web.dashboard.overview import buoy_folders
from host.web.dashboard.pages import create_app

_ADD_UP_EVERY_S = 3600


def serve(folder: Path, listen: str, port: int) -> None:
    """Until Ctrl-C. The address is the one line on standard output."""
    if not folder.is_dir():
        raise PolarpulseError(f"{folder}: no such folder; give a node's, or the store of `host collect`")
    is_ipv6 = ":" in listen
    try:
        listener = socket.create_server((listen, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise PolarpulseError(
            f"{listen}, port {port}: {error.strerror}; choose another --port or --listen"
        ) from None
    with listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            note("There is no login: anyone who can reach this address can read these records.")
        # It would report every request that waits a moment for a thread.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        server = create_server(create_app(folder, listen), sockets=[listener], max_request_body_size=1)
        print(f"http://{f'[{listen}]' if is_ipv6 else listen}:{port}/", flush=True)
        threading.Thread(target=keep_adding_up, args=(folder,), daemon=True).start()
        server.run()


def keep_adding_up(folder: Path) -> None:
    """So that a buoy which nobody has looked at for months opens as quickly as the others."""
    while True:
        with suppress(OSError):
            add_up_all(folder)
        time.sleep(_ADD_UP_EVERY_S)


def add_up_all(folder: Path) -> None:
    for node in buoy_folders(folder).values():
        # The buoy's page will say what is wrong.
        with suppress(PolarpulseError), Records(node) as records:
            hourly_sums(records, Setups(records))
