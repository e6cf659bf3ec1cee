import os
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from edge.contracts.settings import read_settings
from host.flash.payload import Payload
from tests.host.flash import stock
from tests.host.flash.laptop import BROKER_PASSWORD, WIFI, WIFI_KEY, contents
from tests.support.programs import needs

ADC = """[adc]
chip = "mcp3008"
spi_hz = 1000000
range_v = [0, 3.3]
inputs = {p0 = 0, p45 = 1, lcp = 2, rcp = 3}"""


@pytest.mark.parametrize(
    ("release", "system", "hook", "tag"),
    [
        ("bookworm", "bookworm", "systemd", "cp311"),
        ("early-trixie", "trixie", "systemd", "cp313"),
        ("trixie", "trixie", "cloud-init", "cp313"),
    ],
)
def test_each_release_is_recognised_and_a_second_flash_changes_no_boot_file(
    laptop, tmp_path, release, system, hook, tag
):
    card, passes = stock.boot_partition(release, tmp_path / "bootfs"), []
    for _ in range(2):
        done = laptop.flash("--card", card)
        assert (done["system"], done["first_boot"]) == (system, hook)
        passes.append({name: content for name, content in contents(card).items() if "/" not in name})
    assert passes[0] == passes[1]
    assert (card / f"polarpulse/wheels/spidev-3.8-{tag}-{tag}-linux_aarch64.whl").exists()
    (cmdline,) = (card / "cmdline.txt").read_text().splitlines()
    assert cmdline.startswith(stock.ARGUMENTS)
    assert {"panic=10", "systemd.unit=multi-user.target"} <= set(cmdline.split())
    assert "resize" not in cmdline
    assert "firstboot" not in cmdline
    assert ("systemd.run=" in cmdline) == (hook == "systemd")
    if hook == "cloud-init":
        (command,) = yaml.safe_load((card / "user-data").read_text())["bootcmd"]
        assert (card / command[-1].removeprefix("/boot/firmware/")).is_file()


@needs(*(f"/lib/systemd/system-generators/systemd-{name}-generator" for name in ("run", "debug")))
def test_systemds_own_generators_start_the_installer_in_an_ordinary_boot(laptop, card, tmp_path):
    laptop.flash("--card", card)
    units = tmp_path / "generated"
    units.mkdir()
    booted = os.environ | {"SYSTEMD_PROC_CMDLINE": (card / "cmdline.txt").read_text()}
    for name in ("run", "debug"):
        stock.tool(
            f"/lib/systemd/system-generators/systemd-{name}-generator", units, units, units, env=booted
        )
    unit = (units / "kernel-command-line.service").read_text().splitlines()
    assert "ExecStart=/boot/firmware/polarpulse/install.pyz" in unit
    assert not any("Action=" in line for line in unit)
    assert (units / "multi-user.target.wants/kernel-command-line.service").is_symlink()
    assert (card / "polarpulse/install.pyz").read_bytes().startswith(b"#!/usr/bin/python3\n")


def test_config_keeps_the_owners_bytes_and_ours_fall_under_no_filter_of_theirs(laptop, card):
    laptop.add_settings("[wet_end]\nlaser = 5\npumps = [6]")
    laptop.flash("--card", card, "--clock", "ds3231")
    config = card / "config.txt"
    assert (
        b"[pi5]\ndtparam=rtc=off\n[all]\ndtparam=i2c_arm=on\ndtoverlay=i2c-rtc,ds3231\n"
        in config.read_bytes()
    )
    config.write_bytes(config.read_bytes() + b"dtoverlay=w1-gpio\n")
    laptop.flash("--card", card)
    assert config.read_bytes().startswith(stock.CONFIG + b"\n")
    assert [
        line for line in config.read_bytes()[len(stock.CONFIG) :].decode().split("\n") if line[:1] not in "#"
    ] == [
        *("[all]", "dtparam=spi=on", "dtparam=watchdog=on", "gpio=5,6=pd"),
        *("[pi4]", "core_freq=500", "core_freq_min=500", "[all]", "dtoverlay=w1-gpio"),
    ]


def test_the_lines_of_an_expander_are_not_taken_for_the_headers(laptop, card):
    laptop.add_settings('[wet_end]\nchip_label = "an-expander"\nlaser = 3\npumps = [14]')
    done = laptop.flash("--card", card, "--clock", "ds3231", "--clock", "gps")
    assert not any(line.startswith("gpio=") for line in done["config_lines"])


@pytest.mark.parametrize(
    ("settings", "words"), [("", ("--clock", "gps")), ('[[links]]\nto = "iridium:///dev/serial0"', ())]
)
def test_the_console_leaves_the_uart_to_a_gps_or_a_modem(laptop, card, settings, words):
    laptop.add_settings(settings)
    done = laptop.flash("--card", card, *words)
    assert "enable_uart=1" in done["config_lines"]
    assert [word for word in done["cmdline"].split() if "console" in word] == ["console=tty1"]


def test_the_payload_has_the_name_model_and_key_but_no_records(laptop, card, model):
    before = contents(laptop.node)
    done = laptop.flash("--card", card, "--name", "Outer_Bank")
    files = Payload(card / "polarpulse").verified("node")
    assert {"node.toml", "instrument.toml", "model.pulsemodel", "owner.pub"} == {
        n for n in files if "/" not in n
    }
    assert files["model.pulsemodel"].read_bytes() == model.packed
    assert read_settings(card / "polarpulse/node").name == "Outer_Bank"
    assert "# block_frames" in files["node.toml"].read_text()
    assert done["hostname"] == "outer-bank"
    assert contents(laptop.node) == before


def test_secrets_are_in_one_file_and_in_no_output(laptop, card):
    said = "".join(laptop.say("--card", card, *WIFI, *more) for more in (["--dry-run"], ["--json"], []))
    for secret in (BROKER_PASSWORD, WIFI_KEY, "OPENSSH PRIVATE"):
        assert secret not in said
        assert [n for n, content in contents(card).items() if secret.encode() in content] == [
            "polarpulse/secrets.zip"
        ]
    assert "ssh-ed25519" in said


def test_a_dry_run_builds_and_writes_nothing(laptop, card, tmp_path, monkeypatch):
    monkeypatch.setenv("POLARPULSE_CONFIG", str(tmp_path / "config"))
    laptop.wheels, before = None, contents(tmp_path)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert "cross-building needs" in laptop.refusal("--card", card, "--dry-run")
    monkeypatch.setattr(shutil, "which", str)
    assert "dtparam=spi=on" in laptop.say("--card", card, "--dry-run")
    assert contents(tmp_path) == before


def test_what_a_buoy_lacks_follows_its_settings(laptop, card, model):
    def lacks(*words):
        return "\n".join(laptop.flash("--card", card, "--dry-run", *words)["lacks"])

    bare = lacks()
    for words in ("A source", "labels no real signal", "A calibration", "A position", "A link", "A clock"):
        assert words in bare
    laptop.add_settings('latitude = 60\nlongitude = 5\n[[links]]\nto = "mqtts://broker.invalid"')
    (laptop.node / "secrets.toml").unlink()
    linked = lacks("--clock", "gps")
    assert not any(words in linked for words in ("A position", "A link", "A clock"))
    assert all(words in linked for words in ("A password", "broker-ca.pem", "A network", "gpsd and chrony"))
    assert "A network" not in lacks(*WIFI)
    assert "unsynchronised" in lacks("--clock", "pi5")
    assert "A source" not in lacks("--daq", "arecord")
    assert ["Its own position" in lacks("--name", name) for name in ("north", "south")] == [False, True]


def test_a_daq_in_the_settings_is_the_source(laptop, card):
    laptop.add_settings('[daq]\ndriver = "mcc"\nrange_v = [-5, 5]')
    lacks = "\n".join(laptop.flash("--card", card, "--dry-run")["lacks"])
    assert ("libuldaq" in lacks, "A source" in lacks) == (True, False)


def test_a_connection_saved_on_windows_is_taken(laptop, card, tmp_path):
    (tmp_path / "sim").write_bytes("\ufeff[connection]\r\nid=Sjø 100%\r\ntype=gsm\r\n".encode())
    assert "ModemManager" in "".join(laptop.flash("--card", card, "--network", tmp_path / "sim")["lacks"])
    with zipfile.ZipFile(card / "polarpulse/secrets.zip") as secrets:
        (name,) = (name for name in secrets.namelist() if name.endswith(".nmconnection"))
        assert secrets.read(name).decode() == "[connection]\nid=Sjø 100%\ntype=gsm\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("issue.txt", None, "not Raspberry Pi OS"),
        ("kernel7.img", "", "32-bit"),
        ("initramfs8", None, "older than Bookworm"),
        ("firstrun.sh", "", "customisation off"),
        ("user-data", "#cloud-config\nhostname: mine\n", "customisation off"),
        ("cmdline.txt", stock.ARGUMENTS, "has been booted"),
        ("cmdline.txt", "overlayroot=tmpfs resize", "read-only root"),
        ("polarpulse/notes.txt", "mine", "did not make it"),
    ],
)
def test_a_card_that_would_not_work_is_left_alone(laptop, card, name, content, cause):
    (card / name).parent.mkdir(exist_ok=True)
    (card / name).unlink() if content is None else (card / name).write_text(content)
    before = contents(card)
    assert cause in laptop.refusal("--card", card)
    assert contents(card) == before


def test_a_full_card_is_left_alone(laptop, card, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    before = contents(card)
    assert "0.1 MB free" in laptop.refusal("--card", card)
    assert contents(card) == before


@pytest.mark.parametrize(
    ("settings", "words", "cause"),
    [
        ("", "--user root", "login name"),
        ("", "--name nörd", "cannot name a node"),
        ("", "--clock sundial", "not one of"),
        ("", "--wifi harbour", "needs --country"),
        ("", "--wifi harbour --country Norway", "two letters"),
        ("", f"--wifi {'x' * 33} --country NO", "1 to 32 bytes"),
        ("", "--network north/secrets.toml", "not a NetworkManager keyfile"),
        ("", "--ssh-key north/secrets.toml", "not an SSH public key"),
        ("", "--credentials north/secrets.toml", "not a folder"),
        ("", "--installer other", "give one of"),
        ("", "--system trixie", "goes with --installer"),
        ("", "--card nowhere", "not a folder"),
        ("", "--wheels nowhere", "no such folder"),
        ('[[links]]\nto = "nmea:///dev/serial0"', "--clock gps", "both need"),
        ("[wet_end]\nlaser = 3", "--clock ds3231", "GPIO 3 is laser"),
        ("[wet_end]\nlaser = 3", "", "would hold it on"),
        ("[wet_end]\nlaser = 10", "", "SPI needs it"),
        ("", "--clock pi5 --clock ds3231", "one RTC"),
        ('[[alerts]]\nwatch = "total"\nabove_per_ml = 1', "", "no flow is known"),
        ('[[alerts]]\nwatch = "totl"\nabove_per_s = 1', "", "did you mean 'total'"),
        (ADC, "--daq arecord", "reads one source"),
        (ADC.replace("rcp", "other"), "", "rcp"),
        ("colour = 1", "", "unknown key"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(laptop, card, monkeypatch, settings, words, cause):
    monkeypatch.chdir(laptop.node.parent)
    laptop.add_settings(settings)
    before = contents(Path.cwd())
    refusal = laptop.refusal("--card", card, *words.split())
    assert cause in refusal
    assert BROKER_PASSWORD not in refusal
    assert contents(Path.cwd()) == before


def test_faulty_secrets_are_refused_without_being_shown(laptop, card, monkeypatch):
    monkeypatch.setenv("POLARPULSE_WIFI_PASSPHRASE", "tiny")
    assert laptop.refusal("--card", card, *WIFI) == "--wifi: a passphrase has 8 to 63 characters"
    monkeypatch.delenv("POLARPULSE_WIFI_PASSPHRASE")
    assert "no terminal" in laptop.refusal("--card", card, *WIFI)
    (laptop.node / "secrets.toml").write_text("mqtt_password = 86753091")
    assert "86753091" not in laptop.refusal("--card", card)


def test_the_users_own_ssh_keys_are_the_default_and_one_is_needed(laptop, card, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    key, laptop.key = laptop.key, None
    assert "run ssh-keygen" in laptop.refusal("--card", card)
    (tmp_path / ".ssh").mkdir()
    shutil.copy(key, tmp_path / ".ssh/id_ed25519.pub")
    laptop.flash("--card", card)
    assert Payload(card / "polarpulse").manifest.ssh_keys == [key.read_text().strip()]


def test_an_installer_needs_its_system_and_a_node(laptop, tmp_path):
    folder = ("--installer", tmp_path / "jetson")
    assert "needs --system" in laptop.refusal(*folder)
    assert "sets up a Pi" in laptop.refusal(*folder, "--system", "jetpack6", "--clock", "gps")
    laptop.node = None
    assert "give NODE" in laptop.refusal(*folder, "--system", "jetpack6")


def test_a_uart_that_only_one_pi_has_is_pointed_out(laptop, card):
    laptop.add_settings('[[links]]\nto = "nmea:///dev/ttyS0"')
    assert "on a Pi 4 only; use /dev/serial0" in str(laptop.flash("--card", card, "--dry-run")["lacks"])
