"""A buoy as its owner would flash it: an ALSA DAQ, a laser, a pump and a link over TLS."""

import json
import os

import soundfile

from host.flash.target_system import run
from tests.boot import system_image
from tests.boot.guest import BROKER_IP, GPIO_CHIP, NAME

LASER, PUMP = 4, 5
SIGNAL_S = 10
_CARD_BYTES = 16 * 10**9
_SETTINGS = f"""\
name = "{NAME}"
model = {{ allow_simulated = true }}
intervals = {{ length_s = 10 }}
daq = {{ driver = "alsa", device = "hw:CARD=Loopback,DEV=1", range_v = [-5, 5] }}
wet_end = {{ chip_label = "{GPIO_CHIP}", laser = {LASER}, pumps = [{PUMP}], flush_s = 2, warm_up_s = 1 }}
links = [{{ to = "mqtts://{BROKER_IP}", heartbeat_s = 10 }}]
"""


def flash_card(system, unpacked, guest, broker):
    folder = guest.folder
    node, instrument, signal = folder / NAME, folder / NAME / "instrument.toml", folder / "signal.wav"
    run("edge", "init", node, "--instrument", "seawater")
    (node / "node.toml").write_text(_SETTINGS)
    instrument.write_text(instrument.read_text().replace("200000", str(system_image.RATE_HZ)))
    broker.admit(node, NAME)
    run("host", "deploy-model", "seawater", "--to", node)
    # Hum and drift would jump where the loop joins.
    (folder / "steady.toml").write_text("[hardware]\nhum_v = 0\ndrift_v = 0\n")
    water = ("--scenario", folder / "steady.toml", "--seconds", str(SIGNAL_S), "--seed", "1")
    run("hw-sim", "record", signal, "--instrument", instrument, *water)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")

    stock = folder / "stock.img"
    system_image.unpack(system, unpacked)
    system_image.write_image(system, unpacked, soundfile.read(signal, dtype="int16")[0].tobytes(), stock)
    options = ("--image", stock, "--out", guest.card, "--ssh-key", folder / "key.pub", "--json")
    result = json.loads(run("host", "flash", node, *options))
    assert result["first_boot"] == ("cloud-init" if system == "trixie" else "systemd")
    (folder / "known_hosts").write_text(f"{result['known_hosts']}\n")
    stock.unlink()
    os.truncate(guest.card, _CARD_BYTES)
