import re
import shutil
from dataclasses import replace
from email.message import EmailMessage
from types import SimpleNamespace

import pandas as pd
import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.satellite import IntervalKey, SbdHeartbeat, SbdMetadata
from edge.contracts.settings import buoy_names
from edge.contracts.taxa import Taxon
from edge.links.iridium import sbd
from edge.links.mqtt.batches import next_batch
from edge.links.mqtt.messages import topic
from edge.records.intervals import latest_interval
from edge.records.outbox import Outbox
from edge.records.reader import Records
from edge.records.satellite import read_alerts, read_sbd_contact, standing_alerts
from edge.records.shore.folder import buoy_folder
from host import api
from host.collect import iridium, iridium_files
from host.collect.ingest import Ingester
from host.collect.iridium import PayloadCounts, collect_payloads
from hw_sim.testing import Modem
from tests.host.export.nodes import host
from tests.support.bundles import variant
from tests.support.scheduled import BEGAN, NAME, IridiumBuoy, add_alert, add_cycles, editing, one_cycle
from tests.support.simulated_water import intervals_of

MODEL = variant(taxa={"dunaliella": Taxon(name="Dunaliella salina", aphia_id=178972)})
HEADER = "Date Time (UTC),Device,Direction,Payload,Approx Lat/Lng,Payload (Text),Length (Bytes),Credits"


@pytest.fixture(scope="module")
def voyage(tmp_path_factory):
    """Four hours of two cycles each, and an alert, as they left by Iridium."""
    node = one_cycle(tmp_path_factory.mktemp("node"), MODEL)
    add_cycles(node, 7)
    add_alert(node, "<b>bloom</b>", True, run=8)
    with Modem() as modem:
        buoy = IridiumBuoy(node, modem)
        buoy.send()
        buoy.wait(4000)
        buoy.send()
    alert, *legend, first, second, third, fourth = payloads = modem.delivered
    summaries = [first, second, third, fourth]
    return SimpleNamespace(node=node, payloads=payloads, alert=alert, legend=legend, summaries=summaries)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def collect(store, payloads):
    (path := store.with_name("payloads.hex")).write_text("\n".join(payload.hex() for payload in payloads))
    return collect_payloads(store, [path])


def by_mqtt(store, node, intervals):
    """The first so many intervals, and all else."""
    intake = Ingester(store)
    with Records(node) as records:
        outbox = Outbox(records)
        outbox.ends["interval"] = intervals
        for stream in ("run", "alert", "model", "interval"):
            intake.take(topic(NAME, stream), next_batch(outbox, stream, 0)[0])
    intake.commit()
    intake.close()


def counted(node, **options):
    return sum(one.total.count for one in intervals_of(node, **options))


def reasons(store):
    return " ".join(path.read_text() for path in store.glob("_set-aside/*.json"))


def mail(text, attachment=None):
    message = EmailMessage()
    message["Date"] = "Mon, 01 Jun 2026 06:00:00 +0200"
    message.set_content(text)
    if attachment:
        message.add_attachment(attachment, "application", "x-zip-compressed", filename="300234_000001.sbd")
    return message.as_bytes()


def test_every_form_of_delivery_is_stored_once(voyage, store, tmp_path):
    first, second, third, fourth = voyage.summaries
    body = "IMEI: 300234\nMOMSN: 7\nTransmit Time: 2026-06-01T03:00:00Z UTC\nData: {}\n\ngarbled text\n"
    rows = [f'01/Jun/2026 04:10:00,RockBLOCK 1,MO,{one.hex()},"54.1,7.9",,100,2' for one in voyage.payloads]
    others = [
        "01/Jun/2026 09:00:00,RockBLOCK 1,MT,6869,,hi,2,1",
        "01/Jun/2026 09:00:00,RockBLOCK 1,MO,,,,0,1",
    ]
    forms = {
        "300234_000001.SBD": first,
        "iridium.eml": mail("MOMSN: 1\nSession Status: 00 - Transfer OK", second),
        "rockblock.eml": mail(body.format(third.hex())),
        "mailbox-check.eml": mail("IMEI: 300234\nMOMSN: 8\nNo Data"),
        "pasted.txt": body.format(fourth.hex()).replace("\n", "\r\n").encode(),
        "june/typed.hex": f"# from the log\n\n0x{voyage.alert.hex(' ').upper()}\n".encode(),
        "notes.docx": b"not for us",
        ".half-written.sbd": first[:9],
    }
    for name, content in forms.items():
        (path := tmp_path / "inbox" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    seen, inbox = set(), [tmp_path / "inbox"]
    assert collect_payloads(store, inbox, seen) == PayloadCounts(5, 0, 0)
    export = "\r\n".join([HEADER, *reversed(rows), *others])
    (tmp_path / "inbox" / "all.csv").write_text(export)
    assert collect_payloads(store, inbox, seen) == PayloadCounts(len(voyage.legend), 5, 0)
    assert collect_payloads(store, inbox, seen) == PayloadCounts()
    (tmp_path / "inbox" / "all.csv").write_text("\ufeffMessages;;\n" + export.replace(",", ";") + "\n;;;\n")
    assert collect_payloads(store, inbox, seen) == PayloadCounts(0, len(rows), 0)
    assert buoy_names(store) == [NAME]
    assert counted(store / NAME) == counted(voyage.node)


def test_what_is_malformed_is_set_aside_with_its_reason_and_the_rest_goes_on(
    voyage, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(iridium_files, "MAX_FILE_BYTES", 5000)
    good = voyage.summaries[0]
    bad = {
        "a.sbd": (good[:-1], "checksum is wrong"),
        "b.sbd": (good * 4, "7 to 340 bytes"),
        "c.hex": (f"{good.hex()[:-1]}\n{good.hex()}".encode(), "not pairs of hex digits"),
        "d.csv": (b"time,value\n1,2", "no column 'Payload'"),
        "e.eml": (mail("Your invoice"), "not a gateway's e-mail"),
        "f.txt": (b"0" * 6000, "split it"),
        "g.sbd": (sbd.pack_metadata("../up", SbdMetadata("rig", "V"))[1][0], "cannot be a node's name"),
        "h.xlsx": (b"PK", "must end in"),
    }
    for name, (content, _) in bad.items():
        (tmp_path / name).write_bytes(content)
    for duplicates in (0, 1):
        found = collect_payloads(store, [tmp_path / name for name in bad])
        assert found == PayloadCounts(1 - duplicates, duplicates, len(bad))
    assert len(list(store.glob("_set-aside/*.json"))) == len(bad)
    assert all(reason in reasons(store) for _, reason in bad.values())
    (tmp_path / "gone.sbd").symlink_to("nowhere")
    assert collect_payloads(store, [tmp_path]).set_aside == len(bad)
    assert "cannot be read" in reasons(store)
    with pytest.raises(PolarpulseError, match="no such file or folder"):
        collect_payloads(store, [tmp_path / "absent"])


def test_two_names_with_one_tag_are_never_mixed(voyage, store, monkeypatch):
    buoy_folder(store, "south")
    monkeypatch.setattr(iridium, "name_tag", lambda _name: sbd.name_tag(NAME))
    assert collect(store, voyage.payloads) == PayloadCounts(0, 0, len(voyage.payloads))
    assert "north and south share the tag" in reasons(store)


def test_a_summary_is_of_use_alone_and_gets_its_names_when_the_legend_comes(voyage, store):
    collect(store, voyage.summaries[:1])
    (unnamed,) = buoy_names(store)
    table = api.read_intervals(store / unnamed)
    assert table["class"].tolist()[:2] == [f"class {n} of {MODEL.model_id[:8]}" for n in (1, 2)]
    assert set(table["instrument"]) == set(table["calibration_id"]) == {"unknown"}
    assert api.open_dataset(store / unnamed)["class_concentration_per_ml"].notnull().all()
    collect(store, voyage.legend)
    assert buoy_names(store) == [NAME]
    (named,) = intervals_of(store / NAME)
    assert (tuple(named.classes), named.model_id) == (MODEL.manifest.classes, MODEL.model_id)


def test_an_iridium_only_buoy_exports_and_reports_as_its_node_does(voyage, store, tmp_path):
    collect(store, reversed(voyage.payloads))
    buoy = store / NAME
    ours, theirs = api.read_intervals(buoy, "hour"), api.read_intervals(voyage.node, "hour")
    same = [
        "start_utc",
        "first_utc",
        "last_utc",
        "class",
        "taxon_lsid",
        "count",
        "qc_aggregate",
        "model_id",
        "origin",
        "unit",
    ]
    pd.testing.assert_frame_equal(ours[same], theirs[same])
    error = (ours["concentration_per_ml"] - theirs["concentration_per_ml"]).abs()
    assert (error <= 0.002 * theirs["concentration_per_ml_high"]).all()
    assert ours["summary"].all()
    assert ours[["share", "rate_per_s", "detection_limit_per_ml", "too_long"]].isna().all(axis=None)

    day, exact = (intervals_of(folder, period="day")[0].total for folder in (buoy, voyage.node))
    assert day.count == exact.count
    assert day.concentration_per_ml.value == pytest.approx(exact.concentration_per_ml.value, rel=0.01)
    assert day.concentration_per_ml.low < exact.concentration_per_ml.low
    assert len(api.read_intervals(buoy, start="2026-06-01T01:00", end="2026-06-01T03:00")) == 20
    assert len(api.read_intervals(buoy, run=3)) == 10
    dataset = api.open_dataset(buoy)
    assert dataset["taxon_concentration_per_ml"].shape == (1, 4)
    assert "node_uuid" not in dataset.attrs

    assert host("report", buoy, "--out", tmp_path / "buoy.html")["intervals"] == 4
    page = re.sub(r'src="[^"]*"', "", (tmp_path / "buoy.html").read_text())
    assert "Alert since 2026-06-01 03:30:00: &lt;b&gt;bloom" in page
    assert "summaries by satellite" in page
    assert f"{counted(voyage.node):,}" in page
    with pytest.raises(PolarpulseError, match="particles stay on the node"):
        api.read_particles(buoy)


@pytest.mark.parametrize("mqtt_first", [True, False])
@pytest.mark.parametrize(("rows", "summaries"), [(24, 0), (12, 2), (14, 2), (1, 4)])
def test_what_also_came_by_mqtt_counts_once(voyage, store, mqtt_first, rows, summaries):
    routes = [lambda: by_mqtt(store, voyage.node, rows), lambda: collect(store, voyage.payloads)]
    for route in routes if mqtt_first else reversed(routes):
        route()
    buoy = store / NAME
    assert sum(one.summary for one in intervals_of(buoy)) == summaries
    assert counted(buoy) == counted(buoy, period="hour") == counted(voyage.node)
    (day,) = intervals_of(buoy, period="day")
    assert day.total.count == counted(voyage.node)
    with Records(buoy) as records:
        assert [one.name for one in read_alerts(records)] == ["<b>bloom</b>"]
        assert latest_interval(records).end_utc == intervals_of(voyage.node)[-1].end_utc


def test_the_same_run_numbers_of_another_database_are_other_signal(voyage, store, tmp_path):
    with editing(earlier := shutil.copytree(voyage.node, tmp_path / "earlier")) as database:
        uuid = database.execute("SELECT uuid FROM node").fetchone()[0]
        database.execute("UPDATE node SET uuid = ?", (f"{int(uuid[0], 16) ^ 1:x}{uuid[1:]}",))
    by_mqtt(store, earlier, 24)
    collect(store, voyage.summaries)
    assert counted(store / NAME) == 2 * counted(voyage.node)
    assert tuple(intervals_of(store / NAME)[-1].classes) == MODEL.manifest.classes
    by_mqtt(store, voyage.node, 14)
    assert counted(store / NAME) == 2 * counted(voyage.node)


def test_a_link_that_lost_its_place_adds_only_what_was_missing(voyage, store, tmp_path):
    node = shutil.copytree(voyage.node, tmp_path / "node")
    with Modem() as modem:
        buoy = IridiumBuoy(node, modem, every_s=7200)
        buoy.send()
        buoy.wait(9000)
        buoy.send()
    collect(store, [*voyage.summaries[:3], *modem.delivered])
    assert [round(one.duration_s) for one in intervals_of(store / NAME)] == [6, 6, 12]
    assert counted(store / NAME) == counted(node)


def test_the_classes_of_a_lost_message_are_unknown(voyage, store):
    interval = intervals_of(voyage.node)[0]
    names = tuple(f"species {number}" for number in range(20))
    tag, legend = sbd.pack_metadata(NAME, SbdMetadata("rig", "V", interval.model_id, classes=names))
    many = replace(interval, classes=dict.fromkeys(names, interval.total))
    whole, (first, _, last) = (
        list(sbd.pack_reports(NAME, "abcd", [IntervalKey(1, number)], many, tag, None)) for number in (0, 1)
    )
    collect(store, [*legend, *whole, last, first])
    assert {tuple(one.classes) for one in intervals_of(store / NAME)} == {names, names[:8] + names[16:]}
    (hour,) = intervals_of(store / NAME, period="hour")
    assert (tuple(hour.classes), hour.total.count) == (names[:8] + names[16:], 2 * interval.total.count)
    assert api.open_dataset(store / NAME, "hour")["class_name"].values.tolist() == [*hour.classes]


def test_last_contact_and_standing_alerts_follow_the_messages(voyage, store, tmp_path):
    assert read_sbd_contact(voyage.node) is None
    rows = [f"02/Jun/2026 04:10:00,RockBLOCK 1,MO,{one.hex()}" for one in voyage.payloads]
    (tmp_path / "all.csv").write_text("\n".join([HEADER, *rows]))
    collect_payloads(store, [tmp_path / "all.csv"])
    heard = read_sbd_contact(store / NAME)
    assert (f"{heard.received_utc:%d %H:%M}", heard.model_id, heard.running) == (
        "02 04:10",
        MODEL.model_id,
        None,
    )
    with Records(store / NAME) as records:
        assert len(standing_alerts(records)) == 1
        cleared = replace(sbd.unpack(voyage.alert)[1], frame=9, raised=False)
        beat = SbdHeartbeat(int(BEGAN.timestamp()) + 86_400, False, True, 12)
        collect(store, [sbd.pack_alert(NAME, cleared), sbd.pack_heartbeat(NAME, beat)])
        assert (standing_alerts(records), len(read_alerts(records))) == ([], 2)
    assert (read_sbd_contact(store / NAME).running, read_sbd_contact(store / NAME).storage_days) == (
        False,
        12,
    )
