from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import read_settings
from host.deploy.ssh import SshAddress
from host.flash import wheel_build
from host.flash.wheels import BOOKWORM, TRIXIE, choose_wheels, system_named
from tests.host.flash.laptop import contents
from tests.host.flash.small_wheels import wheel, wheelhouse
from tests.support.programs import needs
from tests.support.sshd import running_sshd

TOO_NEW = {"spidev.so": "libc.so.6\0GLIBC_2.17\0GLIBC_2.43\0"}


def chosen(folder, system):
    return [
        path.name.split("-")[:3] for path in choose_wheels(folder, system) if "polarpulse" not in path.name
    ]


def test_wheels_are_judged_as_the_board_would_judge_them(tmp_path):
    wheelhouse(tmp_path)
    wheel(tmp_path, "numpy", "2.3", "cp311-abi3-manylinux_2_39_aarch64")
    wheel(tmp_path, "numpy", "2.4", "cp311-abi3-manylinux_2_28_x86_64")
    wheel(tmp_path, "scipy")
    (tmp_path / "._numpy.whl").touch()
    assert chosen(tmp_path, BOOKWORM) == [["numpy", "2.0", "py3"], ["spidev", "3.8", "cp311"]]
    assert chosen(tmp_path, TRIXIE) == [["numpy", "2.3", "cp311"], ["spidev", "3.8", "cp313"]]
    assert ["tomli", "2.0", "py3"] in chosen(tmp_path, system_named("jetpack6"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda folder: next(folder.glob("spidev*cp313*")).unlink(),
            r"Python 3.13 \(trixie\) of spidev>=3.8",
        ),
        # As when a runtime that was built for NumPy 1 met NumPy 2.
        (lambda folder: wheel(folder, "spidev", "3.9", requires=["numpy<2"]), "of numpy<2"),
        (lambda folder: next(folder.glob("numpy*")).write_bytes(b"PK"), "not a whole wheel"),
        (
            lambda folder: wheel(folder, "spidev", "3.9", "cp313-cp313-linux_aarch64", files=TOO_NEW),
            "needs glibc 2.43, and trixie has 2.41",
        ),
        (lambda folder: (folder / "numpy (1).whl").touch(), "not the name of a wheel"),
    ],
)
def test_wheels_that_could_not_install_are_refused_ashore(tmp_path, spoil, cause):
    spoil(wheelhouse(tmp_path))
    with pytest.raises(PolarpulseError, match=cause):
        choose_wheels(tmp_path, TRIXIE)


def test_a_build_is_kept_until_the_source_changes_and_a_failed_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = wheel_build.source_files(wheel_build.source_folder())
    assert {"setup.py", "cython_ext/ring.pyx", "edge/records/schema.sql"} <= source.keys()
    assert not any(name.endswith(".so") for name in source)
    source, builds = {"setup.py": b"1"}, []
    monkeypatch.setattr(wheel_build, "source_files", lambda _: source)
    with pytest.raises(PolarpulseError, match="no aarch64 wheel"):
        wheel_build.built_wheels(TRIXIE, lambda *_: None)
    for source["setup.py"] in (b"1", b"1", b"2"):
        assert wheel_build.built_wheels(TRIXIE, lambda _, __, folder: builds.append(wheelhouse(folder)))
    assert len(builds) == 2
    assert len(list(tmp_path.glob("polarpulse/wheels/*"))) == 1


def test_where_nothing_can_be_cross_built_the_other_ways_are_named(laptop, tmp_path, monkeypatch):
    laptop.wheels, folder = None, ("--installer", tmp_path / "out", "--system")
    assert "cannot be cross-built; give --from" in laptop.refusal(*folder, "jetpack6")
    monkeypatch.setenv("PATH", "")
    assert "gcc-aarch64-linux-gnu" in laptop.refusal(*folder, "trixie")
    monkeypatch.setattr(wheel_build, "__file__", str(tmp_path / "site-packages/host/flash/wheel_build.py"))
    # Installed from a clone, it finds the clone by pip's note.
    note = f'{{"url": "{Path(__file__).parents[3].as_uri()}"}}'
    monkeypatch.setattr(wheel_build, "distribution", lambda _: SimpleNamespace(read_text=lambda _: note))
    assert wheel_build.source_folder() == Path(__file__).parents[3]
    note = None
    assert "source is not here" in laptop.refusal(*folder, "trixie")


# Stands for an Arm board's Python, and for a pip that would take minutes and a network.
BOARD_PYTHON = """#!/bin/sh
case "$2" in
venv) mkdir -p build/bin && cp "$0" build/bin/python ;;
pip) test -f source/cython_ext/ring.pyx && test "$7" = './source[pi]' && cp -r {wheels} wheels ;;
*) echo aarch64 3.11 ;;
esac
"""


@needs("ssh", "sshd", "ssh-keygen")
def test_a_bench_node_gives_its_settings_and_model_and_builds_the_wheels(
    laptop, model, card, tmp_path, monkeypatch
):
    for folder in ("sshd", "bin"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/python3").write_text(BOARD_PYTHON.format(wheels=laptop.wheels))
    (tmp_path / "bin/python3").chmod(0o755)
    laptop.add_settings("latitude = 60\nlongitude = 5")
    run = wheel_build.run_remote
    with running_sshd(tmp_path / "sshd") as sshd:
        monkeypatch.setenv("PATH", sshd.environment["PATH"])
        address, elsewhere = sshd.address(laptop.node), replace(laptop, node=None, wheels=None)
        with pytest.raises(PolarpulseError, match="but other needs aarch64"):
            wheel_build.build_on(
                SshAddress.parse(address), {}, replace(BOOKWORM, name="other", python="2.7"), tmp_path
            )
        path = f"PATH={tmp_path}/bin:/usr/bin:/bin"
        monkeypatch.setattr(
            wheel_build, "run_remote", lambda to, words, *fed: run(to, ["env", path, *words], *fed)
        )
        assert "give --name" in elsewhere.refusal("--card", card, "--from", address)
        done = elsewhere.flash("--card", card, "--from", address, "--name", "south")
    assert done["model_id"] == model.model_id
    settings = read_settings(card / "polarpulse/node")
    assert (settings.name, settings.site.latitude) == ("south", 60)
    assert len(contents(card / "polarpulse/wheels")) == 3
    assert "node/secrets.toml" not in done["secrets"]


def test_wheels_that_come_back_damaged_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(wheel_build, "run_remote", lambda *_: b"Welcome aboard\naarch64 3.11\n")
    with pytest.raises(PolarpulseError, match="came back damaged"):
        wheel_build.build_on(SshAddress.parse("ssh://bench.invalid"), {}, BOOKWORM, tmp_path)
