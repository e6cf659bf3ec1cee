"""Other sensors' lines, from the port to the shore."""

import os
import threading
import time
from contextlib import contextmanager

import netCDF4
import numpy as np
import pandas as pd
import pynmea2
import pytest

from edge.bench.doctor import Doctor
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.readings import SensorSettings
from edge.contracts.satellite import IntervalKey, SbdMetadata
from edge.contracts.settings import NodeSettings
from edge.links.iridium import sbd
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.readings import ReadingMeans, mean_readings, readings_of
from edge.runtime.status import describe_status, node_status
from edge.sensors import reader
from edge.sensors.lines import LineParser
from host.collect.iridium import collect_payloads
from hw_sim.devices.sensors import FAULTS
from hw_sim.testing import Sensors
from tests.host.export.nodes import host
from tests.support.fleet import deliver, messages_of
from tests.support.simulated_water import intervals_of, new_node, run_node, seawater, water
from tests.support.waiting import wait_for

T, S = "sea_water_temperature", "sea_water_practical_salinity"
PLACE = {"latitude": -48.1173, "longitude": -11.516666}
COLUMNS = {"columns": ["temperature", "salinity"]}


def nmea(body):
    return f"${body}*{pynmea2.NMEASentence.checksum(body):02X}".encode()


def parser(in_air=False, **settings):
    return LineParser(SensorSettings(port="/p", **settings), in_air)


def mean_of(readings):
    means, sums = ReadingMeans(), IntervalSums(seawater(), None)
    sums["frames_read"] = 1000
    for each in readings:
        means.add(each)
    means.enter(sums)
    return readings_of(sums)


@pytest.mark.parametrize(
    ("line", "settings", "expected"),
    [
        (nmea("GPGGA,123519,4807.038,S,01131.000,W,1,08,0.9,545.4,M,46.9,M,,"), {}, PLACE),
        (b"\xff\0" + nmea("GNRMC,123519,A,4807.038,S,01131.000,W,022.4,084.4,230394,003.1,W"), {}, PLACE),
        (nmea("GPGLL,4807.038,S,01131.000,W,225444,A,D"), COLUMNS, PLACE),
        (nmea("GPGLL,4807.038,S,01131.000,W,225444,A,E"), {}, {}),
        (nmea("GPGGA,123519,4807.038,S,01131.000,W,6,08,0.9,545.4,M,46.9,M,,"), {}, {}),
        (nmea("GPGGA,123519,0000.000,N,00000.000,E,1,08,0.9,545.4,M,46.9,M,,"), {}, {}),
        (nmea("GPGGA,123519,4807.038,S,,,1,08,0.9,545.4,M,46.9,M,,"), {}, {}),
        (nmea("GPRMC,123519,A,9807.038,S,01131.000,W"), {}, {}),
        (b"$YXMTW,12.5,C*14", {}, {T: 12.5}),
        (b"$YXMTW,22.5,C*14", {}, {}),
        (nmea("YXMTW,,C"), {}, {}),
        (nmea("YXMTW,nan,C"), {}, {}),
        (
            nmea("WIMDA,29.9,I,1.0132,B,18.5,C,,C,71.0,,,,,T,,M,9.7,N,5.0,M"),
            {},
            {"air_pressure": 1013.2, "air_temperature": 18.5, "relative_humidity": 71, "wind_speed": 5},
        ),
        (
            nmea("YXXDR,C,9.5,C,ENV_WATER_T,C,40,C,ENGINE,G,2.5,,FLUO,H,,P,RH"),
            {"names": {"fluo": "turbidity"}},
            {T: 9.5, "sea_water_turbidity": 2.5},
        ),
        (b"Temp: 12.5\xc2\xb0C\tSAL=3.3e1 volts=12", {}, {T: 12.5, S: 33}),
        (b'{"lat": -48.1173, "lon": -11.516666, "temp":12.5}', {}, PLACE | {T: 12.5}),
        (b"t1= 12.5, s= 33.0", {"names": {"t1": "temperature", "s": "salinity"}}, {T: 12.5, S: 33}),
        (b"temperature=12.5 pressure=990", {"in_air": True}, {"air_temperature": 12.5, "air_pressure": 990}),
        (b"temperature=12,5 salinity=3x3 latitude=5", {}, {}),
        (b"temperature=40F", {}, {}),
        (b"12,5;33,0", COLUMNS, {T: 12.5, S: 33}),
        (b"12.5\t-99", COLUMNS, {T: 12.5}),
        (b"12.5, 33.0, 33.1", COLUMNS, {}),
        (
            b"# 3.9, 20 Nov 2026",
            {"columns": ["conductivity", ""], "scale": {"conductivity": 10}},
            {"sea_water_electrical_conductivity": 39},
        ),
    ],
)
def test_a_line_gives_its_readings_or_none(line, settings, expected):
    assert parser(**settings).parse(line) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"sensors": [{"port": "/p", "columns": ["salt"]}]}, "no quantity is called 'salt'"),
        ({"sensors": [{"port": "/p"}], "links": [{"to": "nmea:///p"}]}, "/p is given twice"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tables, message):
    with pytest.raises(PolarpulseError, match=message):
        validate(NodeSettings, tables, "node.toml")


@pytest.mark.parametrize("line_format", ["nmea", "named", "columns"])
def test_no_simulated_fault_moves_a_mean_and_each_leaves_out_what_it_should(line_format):
    parse = parser(**(COLUMNS if line_format == "columns" else {})).parse
    place = set() if line_format == "columns" else set(PLACE)
    left = {"silence": set(), "garbage": set(), "no-fix": {T, S}, "out-of-range": place}
    for fault in FAULTS:
        with Sensors([fault], line_format=line_format, every_s=1e4) as sensors:
            lines = b"".join(map(sensors.report, range(60))).splitlines()
        found, truth = mean_of(map(parse, lines)), sensors.truth[30]
        true = {T: truth.temperature, S: truth.salinity} | truth._asdict()
        assert found == pytest.approx(
            {name: true[name] for name in left.get(fault, {T, S} | place)}, abs=0.01
        )


@pytest.mark.parametrize(
    ("instrument", "site", "name"),
    [
        ("aerosol", {}, "air_temperature"),
        ("seawater", {"height_m": 2}, "air_temperature"),
        ("seawater", {}, T),
    ],
)
def test_a_bare_temperature_is_that_of_what_the_node_samples(instrument, site, name):
    settings = NodeSettings(sensors=[{"port": "/p"}], site=site)
    (sensor,) = reader.sensor_readers(settings, load_instrument(instrument))
    assert sensor._parser.parse(b"temperature=9") == {name: 9}


def test_positions_are_averaged_across_the_antimeridian_and_a_lone_wild_value_is_dropped():
    track = [{"latitude": -17.0, "longitude": each} for each in (179.97, 179.99, -179.99, -179.97, -179.95)]
    assert mean_of(track) == pytest.approx({"latitude": -17, "longitude": -179.99}, abs=1e-5)
    parts = [track[0] | {T: 10}, {}, track[3]]
    assert mean_readings(parts, [1, 9, 2]) == pytest.approx({"latitude": -17, "longitude": -179.99, T: 10})
    assert mean_of({T: each} for each in (12.5, 12.5, 2.5, 12.5, 12.5)) == {T: 12.5}


@pytest.fixture
def eager(monkeypatch):
    for name in ("READ_EVERY_S", "RETRY_S"):
        monkeypatch.setattr(reader, name, 0.02)


def test_a_reader_joins_lines_skips_a_part_and_returns_after_the_cable_does(eager, monkeypatch):
    def send(*pieces):
        for piece in pieces:
            os.write(sensors._master, piece)
            time.sleep(0.05)

    @contextmanager
    def opening(*arguments):
        """The port is opened in the middle of a line."""
        with real(*arguments) as line:
            os.write(sensors._master, b"2.5, 3")
            wait_for(lambda: line.in_waiting)
            opened.set()
            yield line

    real, opened = reader.open_port, threading.Event()
    monkeypatch.setattr(reader, "open_port", opening)
    with Sensors(["silence"]) as sensors:
        settings = SensorSettings(port=str(sensors.port), **COLUMNS)
        with reader.SensorReader(settings, False, 1, 1e-3) as sensor:
            assert opened.wait(60)
            send(b"3.0\r\n12.", b"5, 33.0\r", b"\n" + b"1" * 600, b".5, 20\n13.5, 34.0\n")
            taken = []
            wait_for(lambda: taken.extend(sensor.take()) or len(taken) >= 2)
            assert taken == [{T: 12.5, S: 33}, {T: 13.5, S: 34}]
            wait_for(lambda: sensor.state.startswith("sends nothing"))
            send(b"\xfe\xfd\n")
            wait_for(lambda: "check baud" in sensor.state)
            opened.clear()
            sensors.unplug()
            wait_for(lambda: "check the cable" in sensor.state)
            sensors.plug_in()
            assert opened.wait(60)
            send(b"\n14.5, 35.0\n")
            assert wait_for(lambda: [*sensor.take()]) == [{T: 14.5, S: 35}]


def test_readings_go_ashore_by_both_links_and_dead_sensors_change_no_count(eager, tmp_path, monkeypatch):
    def opening(port, baud):
        if port == str(hanging):
            released.wait()
        return real(port, baud)

    def blocks():
        for block in np.split(samples, 4):
            sent = len(good.truth)
            wait_for(lambda sent=sent: len(good.truth) > sent + 15)
            yield block

    real, released, samples = reader.open_port, threading.Event(), water(2, rate_per_s=50).samples
    monkeypatch.setattr(reader, "open_port", opening)
    intervals, hanging = "[intervals]\nlength_s = 1\n", tmp_path / "hangs"
    with (
        Sensors(["noise"], longitude=180, every_s=0.02) as good,
        Sensors(["garbage"], every_s=0.02) as babbling,
    ):
        ports = (good.port, babbling.port, hanging, tmp_path / "missing")
        tables = "".join(f'[[sensors]]\nport = "{port}"\ntimeout_s = 0.5\n' for port in ports)
        node = new_node(tmp_path / "north", settings=intervals + tables)
        try:
            found = run_node(node, blocks(), live=True)
            status = describe_status(node_status(node))
        finally:
            released.set()
        checks = [one for one in Doctor(node, None, 1).examine() if one.check == "sensor"]
    assert [one.status for one in checks] == ["ok", "warning", "warning", "warning"]
    alone = run_node(new_node(tmp_path / "alone", settings=intervals), [samples], live=True)
    assert [one.total for one in found] == [one.total for one in alone]
    assert (len(found), alone[0].readings) == (2, {})
    last = found[-1].readings
    expected = {"latitude": 54.18, "longitude": 180, T: 12.5, S: 33}
    assert last | {"longitude": abs(last["longitude"])} == pytest.approx(expected, abs=0.01)
    for words in ("practical salinity 3", "sends no valid reading", "/hangs: sends nothing", "No such file"):
        assert words in status

    deliver(tmp_path / "store", messages_of(node))
    assert [one.readings for one in intervals_of(tmp_path / "store/north")] == [one.readings for one in found]
    for name in ("fleet.csv", "fleet.nc"):
        host("export", tmp_path / "store", "--out", tmp_path / name)
    row = pd.read_csv(tmp_path / "fleet.csv").iloc[-1].rename(lambda name: name.removeprefix("precise_"))
    assert row[list(last)].to_dict() == pytest.approx(last)
    with netCDF4.Dataset(tmp_path / "fleet.nc") as dataset:
        series = dataset.get_variables_by_attributes(
            standard_name=last.__contains__, cell_methods="time: mean"
        )
        assert {one.standard_name: one[:].ravel()[-1] for one in series} == pytest.approx(last)
    tag, metadata = sbd.pack_metadata("north", SbdMetadata("seawater", "count"))
    (report,) = sbd.pack_reports("north", "abcd", [IntervalKey(1, 1)], found[-1], tag, None)
    (tmp_path / "mail.hex").write_text("\n".join(each.hex() for each in (*metadata, report)))
    collect_payloads(tmp_path / "sky", [tmp_path / "mail.hex"])
    assert intervals_of(tmp_path / "sky/north")[0].readings == pytest.approx(last, rel=0, abs=6e-4)
