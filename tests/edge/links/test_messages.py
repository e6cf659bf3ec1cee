"""The one definition of each MQTT message, against what released nodes sent."""

import json
import shutil
from pathlib import Path

import pytest

from edge.contracts.messages import ROW_TYPES, VERSION, MalformedMessage, RowBatch, parse, to_json
from edge.links.mqtt.messages import UpdateReport, parse_message

FIXTURES = Path(__file__).parents[2] / "fixtures"


def test_a_captured_message_is_written_again_to_the_byte(tmp_path):
    shutil.unpack_archive(FIXTURES / f"messages-{VERSION}.tar.xz", tmp_path)
    kinds = set()
    for topic, text in json.loads((tmp_path / "mqtt.json").read_text()):
        kinds.add(kind := topic.rpartition("/")[2])
        message = parse_message(kind, text.encode())
        if isinstance(message, RowBatch):
            message.rows = [parse(ROW_TYPES[kind], row) for row in message.rows]
        written = (
            message.model_dump_json().encode() if isinstance(message, UpdateReport) else to_json(message)
        )
        assert written == text.encode()
    assert kinds >= {"run", "alert", "interval", "heartbeat", "status"}


@pytest.mark.parametrize(
    ("kind", "payload", "reason"),
    [
        ("heartbeat", b'{"version": 3}', "upgrade polarpulse"),
        ("updates", b'{"version": 3, "answers": []}', "upgrade polarpulse"),
        ("updates", b"{}", "lacks its version"),
        ("status", b'{"online": true}', "version: Field required"),
    ],
)
def test_a_message_of_no_known_version_is_refused_for_that(kind, payload, reason):
    with pytest.raises(MalformedMessage, match=reason):
        parse_message(kind, payload)
