"""Signed updates through a real broker."""

import hashlib
import math
import os
import shutil
from contextlib import closing, nullcontext
from importlib.metadata import version
from importlib.resources import files

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import read_settings
from edge.links.mqtt import link as mqtt
from edge.links.mqtt import ota
from edge.links.mqtt.connection import Connection, LinkDown
from edge.links.mqtt.messages import UpdateReport
from edge.links.mqtt.ota import PIECE_BYTES
from edge.updates import link_fallback, signing
from edge.updates.configuration import ConfigurationChange
from edge.updates.probation import read_update_status
from edge.updates.signing import (
    SignedUpdate,
    config_folder,
    owner_private_key,
    owner_public_key,
    read_counter,
    sign_update,
    trust_owner,
)
from edge.updates.software.store import FLASHED
from edge.updates.version_store import installed_model_id
from host.collect.ingest import Ingester
from host.deploy.mqtt import send_update
from host.flash import upgrade
from host.flash.software import Build
from host.flash.wheels import BOOKWORM
from host.store.overview import read_overview
from tests.host.export.nodes import host
from tests.host.flash import small_wheels
from tests.support.bundles import variant
from tests.support.buoy import Buoy, build
from tests.support.commands import refusal, run
from tests.support.fleet import collecting, count, link_once, linking, moored, sql
from tests.support.mosquitto import eventually

NEW = variant(name="new")


@pytest.fixture
def north(north):
    trust_owner(north, owner_public_key())
    return north


@pytest.fixture
def target(broker):
    return f"{broker.address}/north"


@pytest.fixture
def fetched(monkeypatch):
    """The number of each piece that the node asks for."""
    numbers, subscribe = [], Connection.subscribe

    def noting(self, topic):
        if "/piece/" in topic:
            numbers.append(int(topic.rpartition("/")[2]))
        subscribe(self, topic)

    monkeypatch.setattr(Connection, "subscribe", noting)
    return numbers


def answers(node):
    path = node / "links" / "answers.json"
    return UpdateReport.model_validate_json(path.read_bytes()).answers if path.exists() else []


def answered(node, number=1):
    """The latest answer, once there are so many."""
    with linking(node):
        eventually(lambda: len(answers(node)) == number and "interrupted" not in str(answers(node)[-1]))
    return answers(node)[-1]


def count_ashore(store):
    return sql(store / "north", "SELECT max(counter) FROM update_counts")[0][0]


def offer_of(folder, content=NEW.packed, **changes):
    count = read_counter(folder)
    fields = {"node": "north", "epoch": count.epoch, "counter": count.counter + 1, "kind": "model"}
    return SignedUpdate(**fields | changes, size=len(content), sha256=hashlib.sha256(content).hexdigest())


def leave(broker, update, signed, content=NEW.packed):
    with broker.client("shore") as shore:
        for number, start in enumerate(range(0, len(content), PIECE_BYTES)):
            shore.publish(f"polarpulse/north/to/piece/{update}/{number}", content[start:][:PIECE_BYTES], True)
        shore.publish(f"polarpulse/north/to/offer/{update}", signed, retain=True)
        shore.flush()


def waiting_at(broker):
    with broker.client("north") as client:
        client.subscribe("polarpulse/north/to/#")
        client.publish("polarpulse/north/to/end", b"end")
        topics = []
        eventually(lambda: topics.extend(m.topic for m in client.receive(0.1)) or "/end" in "".join(topics))
        return topics[:-1]


def test_updates_wait_for_a_node_that_is_away_and_the_collector_reports_them(north, broker, target, store):
    old = installed_model_id(north)
    assert send_update(target, "model", NEW.packed) is None
    assert host("configure", "--to", target, "--set", "intervals.length_s=7")["state"] == "queued"
    assert host("rollback", "--to", target)["state"] == "queued"
    answered(north, 3)
    assert [each.outcome.standing.id for each in answers(north)][::2] == [NEW.model_id, old]
    assert read_settings(north).intervals.length_s == 7
    link_once(north)
    assert waiting_at(broker) == []
    log = store / "north" / "updates.log"
    with collecting(store, broker):
        eventually(lambda: log.exists() and log.read_text().count("accepted") == 3)
    with closing(Ingester(store)) as intake:
        intake.take("polarpulse/north/updates", (north / "links" / "answers.json").read_bytes())
    assert len(log.read_text().splitlines()) == 3


def test_a_node_that_is_online_answers(north, target):
    with linking(north):
        assert send_update(target, "model", NEW.packed, wait_s=240).standing.id == NEW.model_id
        with pytest.raises(PolarpulseError, match="the node refused the update: the bundle"):
            send_update(target, "model", b"no bundle")
    assert installed_model_id(north) == NEW.model_id


def test_the_commands_reach_a_node_that_is_offline_now(north, target, tmp_path):
    (tmp_path / "new.pulsemodel").write_bytes(NEW.packed)
    assert "queued" in run("host", "deploy-model", tmp_path / "new.pulsemodel", "--to", target)
    eventually(lambda: run("edge", "link", north, "--once") and answers(north))
    assert installed_model_id(north) == NEW.model_id
    with linking(north):
        assert send_update(target, "rollback", b"model", wait_s=240)
        assert "now uses" in run("host", "configure", "--to", target, "--set", "intervals.length_s=7")
    assert read_settings(north).intervals.length_s == 7


def test_a_changed_link_is_taken_up_and_proves_itself(north, broker, target):
    settings = (north / "node.toml").read_text().replace("heartbeat_s = 0.2", "heartbeat_s = 0.3")
    (north.parent / "new.toml").write_text(settings)
    link_once(north)
    host("configure", "--to", target, "--settings", north.parent / "new.toml")
    with linking(north):
        eventually(lambda: read_settings(north).links[0].heartbeat_s == 0.3)
        eventually(lambda: not read_update_status(north, "configuration").awaits_link)


@pytest.mark.parametrize(
    "more",
    [
        'heartbeat_s = 0.2\n[[links]]\nto = "{address}/"',
        "waveforms_kb_per_day = 1e308",
        "waveforms_kb_per_day = 5e-324",
    ],
)
def test_links_that_connect_take_updates_however_odd_they_are(template_buoy, broker, target, tmp_path, more):
    north = moored(template_buoy, tmp_path / "north", broker, more.format(address=broker.address))
    trust_owner(north, owner_public_key())
    assert len(link_once(north)) == 1
    host("configure", "--to", target, "--set", "intervals.length_s=7")
    assert answered(north).outcome


def test_what_the_owner_did_not_sign_for_this_node_is_refused_unfetched(north, broker, fetched):
    old, key, offer = installed_model_id(north), owner_private_key(), offer_of(north)
    cases = {
        "unsigned": (offer.model_dump_json().encode(), "unsigned"),
        "foreign": (sign_update(offer, Ed25519PrivateKey.generate()), "another key"),
        "altered": (sign_update(offer, key).replace(b'"model"', b'"rollback"'), "altered"),
        "misaddressed": (sign_update(offer_of(north, node="south"), key), "addressed to south"),
        "old": (sign_update(offer_of(north, counter=1), key), "older than"),
    }
    for update, (signed, _) in cases.items():
        leave(broker, update, signed)
    answered(north, len(cases))
    for answer in answers(north):
        assert cases[answer.id][1] in answer.refusal
    assert (installed_model_id(north), fetched) == (old, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [(NEW.packed[:-1] + b"!", "not what was signed"), (NEW.packed[:-1], "damaged"), (b"", "no longer at")],
    ids=["altered", "short", "missing"],
)
def test_altered_or_missing_content_is_refused(north, broker, content, cause, monkeypatch):
    if not content:
        monkeypatch.setattr(ota, "PIECE_S", 0)
    leave(broker, "one", sign_update(offer_of(north), owner_private_key()), content)
    assert cause in answered(north).refusal
    assert installed_model_id(north) != NEW.model_id
    assert not list((north / "links").glob("*.part"))


def test_a_replay_is_refused_after_a_rollback_and_the_loss_of_database_or_count(north, broker, target):
    old, signed = installed_model_id(north), sign_update(offer_of(north), owner_private_key())
    leave(broker, "first", signed)
    assert answered(north).outcome
    send_update(target, "rollback", b"model")
    assert answered(north, 2).outcome
    for path in north.glob("records.sqlite*"):
        path.unlink()
    leave(broker, "again", signed)
    assert "replay" in answered(north, 3).refusal

    count = north / "links" / signing.COUNT_FILE
    count.write_bytes(count.read_bytes().replace(b'"counter":1', b'"counter":'))
    leave(broker, "damaged", signed)
    assert "lost its count" in answered(north, 4).refusal
    link_once(north)
    shutil.rmtree(north / "links")
    leave(broker, "lost", signed)
    assert "lost its count" in answered(north).refusal
    assert installed_model_id(north) == old

    link_once(north)
    send_update(target, "model", NEW.packed)
    assert answered(north, 2).outcome


@pytest.mark.parametrize("reminder", ["broker", "collector"])
def test_a_restored_node_takes_no_old_update_again(north, broker, store, tmp_path, monkeypatch, reminder):
    monkeypatch.setattr(mqtt, "RECEIPT_S", 60 * (reminder == "collector"))
    old, signed = installed_model_id(north), sign_update(offer_of(north), owner_private_key())
    backup = shutil.copytree(north, tmp_path / "backup")
    leave(broker, "first", signed)
    with collecting(store, broker):
        assert answered(north).outcome
        eventually(
            lambda: (
                link_once(north)
                and count(store / "north", "update_counts")
                and count_ashore(store) == read_counter(north).counter
            )
        )
    shutil.rmtree(north)
    backup.rename(north)
    if reminder == "collector":
        broker.kill()
        broker.start()
    leave(broker, "first", signed)
    with collecting(store, broker) if reminder == "collector" else nullcontext():
        assert "replay" in answered(north).refusal
    assert installed_model_id(north) == old


def test_no_offer_however_large_or_bad_holds_up_the_next(north, broker, target, monkeypatch):
    apply = ota.apply_update
    monkeypatch.setattr(
        ota, "apply_update", lambda *given: apply(*given) if given[1] == "model" else {}["x" * 3_000_000]
    )
    leave(broker, "huge", bytes(1_500_000), b"")
    leave(broker, "n" * 60_000, b"unsigned", b"")
    send_update(target, "rollback", b"model")
    send_update(target, "model", NEW.packed)
    assert answered(north, 2).outcome.standing.id == NEW.model_id


def test_no_clock_is_trusted(north, target, monkeypatch):
    for number, host_clock_ms in enumerate((10**15, 0), 1):
        monkeypatch.setattr("host.deploy.mqtt.counter_now", lambda now=host_clock_ms: now)
        # As from another computer, which goes by the node's own count.
        (config_folder() / "last-update").unlink(missing_ok=True)
        send_update(target, "model", variant(name=f"at {host_clock_ms}").packed)
        assert answered(north, number).outcome
        link_once(north)


def test_a_transfer_keeps_to_its_bytes_and_resumes(template_buoy, broker, target, tmp_path, fetched):
    north = moored(template_buoy, tmp_path / "north", broker, "updates_mb_per_day = 0.06")
    trust_owner(north, owner_public_key())
    shipped = files("polarpulse_models").joinpath("seawater/seawater.pulsemodel").read_bytes()
    send_update(target, "model", shipped)
    eventually(lambda: link_once(north) and fetched)
    link_once(north)
    assert fetched == [0, 1]
    part = next((north / "links").glob("*.part"))
    part.write_bytes(part.read_bytes()[:-100])
    (north / "node.toml").write_text((north / "node.toml").read_text().replace("= 0.06", "= 1e9"))
    assert answered(north).outcome
    assert fetched == [0, 1, *range(1, math.ceil(len(shipped) / PIECE_BYTES))]


def test_no_allowance_is_too_small_for_its_own_undoing(template_buoy, broker, target, tmp_path):
    north = moored(template_buoy, tmp_path / "north", broker, "updates_mb_per_day = 1e-9")
    trust_owner(north, owner_public_key())
    send_update(target, "model", bytes(2 * PIECE_BYTES))
    for allowance in (0, 5):
        link = f'links=[{{to="{broker.address}", updates_mb_per_day={allowance}}}]'
        host("configure", "--to", target, "--set", link, "--force")
    assert answered(north, 3).outcome
    assert "hold up later updates" in answers(north)[0].refusal
    assert "nothing could undo it" in answers(north)[1].refusal
    assert read_settings(north).links[0].updates_mb_per_day == 5


@pytest.mark.parametrize("once", [False, True])
def test_the_link_alone_comes_back_from_a_name_that_the_broker_refuses(north, target, monkeypatch, once):
    monkeypatch.setattr(link_fallback, "LINK_TIMEOUT_S", 500 if once else 2)
    send_update(target, "configuration", ConfigurationChange(values={"name": "nobody"}).pack())
    eventually(lambda: link_once(north) and answers(north))
    assert read_update_status(north, "configuration").awaits_link
    if once:
        with pytest.raises(LinkDown, match="refused nobody"):
            link_once(north)
        link_once(north)
    else:
        with linking(north):
            # For a moment between ledger and files, the settings are neither awaited nor proven.
            eventually(lambda: read_update_status(north, "configuration").state == "proven")
    assert (read_settings(north).name, read_update_status(north, "configuration").state) == (None, "proven")


def test_a_link_that_dies_while_installing_does_not_install_again(north, broker, target, monkeypatch):
    def dying(*_):
        raise SystemExit

    send_update(target, "rollback", b"model")
    monkeypatch.setattr(ota, "apply_update", dying)
    with pytest.raises(SystemExit):
        eventually(lambda: not link_once(north))
    eventually(lambda: link_once(north) and not waiting_at(broker))
    assert "interrupted" in answers(north)[0].refusal


@pytest.mark.parametrize(("link", "cause"), [("", "no owner.pub"), ("updates_mb_per_day = 0", "= 0")])
def test_a_node_may_be_closed_to_updates(template_buoy, broker, target, tmp_path, link, cause):
    north = moored(template_buoy, tmp_path / "north", broker, link)
    if link:
        trust_owner(north, owner_public_key())
    send_update(target, "rollback", b"model")
    assert cause in answered(north).refusal


def test_what_cannot_be_sent_is_an_error(broker, target):
    for address in (broker.address, f"{broker.address}/+"):
        with pytest.raises(PolarpulseError, match="one node's name"):
            send_update(address, "rollback", b"model")
    with pytest.raises(PolarpulseError, match="at most 16 MB"):
        send_update(target, "model", bytes(16_000_001))
    broker.admit(config_folder(), "south")
    with pytest.raises(LinkDown, match="refused shore"):
        send_update(target, "rollback", b"model")


def test_init_installs_the_owners_public_key_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setenv("POLARPULSE_CONFIG", str(tmp_path / "config"))
    run("edge", "init", tmp_path / "a", "--instrument", "seawater")
    private = tmp_path / "config" / "owner.key"
    assert (tmp_path / "a" / "owner.pub").read_bytes() == owner_public_key()
    assert private.stat().st_mode & 0o777 == 0o600
    options = ("--instrument", "seawater", "--owner-key", private)
    assert "not an Ed25519 public key" in refusal("edge", "init", tmp_path / "b", *options)
    assert not (tmp_path / "b").exists()
    private.write_text("damaged")
    with pytest.raises(PolarpulseError, match="restore it"):
        owner_public_key()


def test_software_goes_as_a_signed_patch_and_can_be_undone(
    north, broker, target, store, fetched, tmp_path, monkeypatch
):
    def launch(version_id):
        monkeypatch.setenv("POLARPULSE_LAUNCHED", buoy.store.environment(version_id)["POLARPULSE_LAUNCHED"])

    def send():
        return upgrade.Upgrade(tmp_path / "new", None).send(target)

    library = {"big.so": os.urandom(3 * PIECE_BYTES)}
    old, _ = (
        Build.of(
            [
                small_wheels.wheel(
                    tmp_path / name, "polarpulse", version("polarpulse"), files=build(name) | library
                )
            ]
        )
        for name in ("old", "new")
    )
    buoy = Buoy(tmp_path / "opt", north, old.files)
    monkeypatch.setattr("edge.updates.software.install._flush", lambda _: None)
    monkeypatch.setattr(mqtt, "RECEIPT_S", 0.2)
    with pytest.raises(PolarpulseError, match="never heard"):
        send()
    link_once(north)
    with pytest.raises(PolarpulseError, match="by ssh:// once"):
        send()
    launch(FLASHED)
    link_once(north)
    with pytest.raises(PolarpulseError, match="did not flash or send"):
        send()
    old.remember(BOOKWORM)
    assert send() is None
    assert answered(north).outcome.standing.state == "probation"
    assert (fetched, buoy.says("status")) == ([0], ["new", "status"])

    launch(new := buoy.current.id)
    with collecting(store, broker), linking(north):
        eventually(lambda: (read_overview("north", store / "north").software or "").endswith(new[:8]))
        eventually((north / "software/linked").exists)
    send_update(target, "rollback", b"software", wait_s=0)
    assert answered(north, 2).outcome.standing.id == FLASHED
