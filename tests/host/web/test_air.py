"""An aerosol node's files and pages do not speak of buoys and water."""

import re

from edge.contracts.instrument import load_instrument
from edge.contracts.intervals import WARNINGS
from edge.runtime.folder import create_node
from edge.runtime.status import describe_status, node_status
from edge.updates.install import install_model
from host import api
from host.training.models import load_model
from host.web.dashboard.app import create_app
from hw_sim.testing import Simulation
from tests.host.export.nodes import host
from tests.support.fleet import deliver, messages_of
from tests.support.simulated_water import run_node

MARINE = re.compile(r"buoy|water|marine|\bsea\b|bloom|alga|salin|phaeo", re.IGNORECASE)


def test_its_files_and_pages_are_in_neutral_words(tmp_path):
    create_node(node := tmp_path / "roof", "aerosol")
    install_model(node, load_model("aerosol"))
    run_node(node, [Simulation("aerosol", rate_per_s=500).samples(200_000)], load_instrument("aerosol"))
    for name in ("roof", "yard"):
        deliver(store := tmp_path / "store", list(messages_of(node, name)))
    texts = [path.read_text(encoding="utf-8") for path in (*node.glob("*.toml"), *store.glob("*/*.toml"))]
    texts += [*WARNINGS.values(), describe_status(node_status(node)), api.read_intervals(store).to_csv()]
    data = api.open_dataset(store, "hour")
    texts.append(repr([data.attrs, *((name, one.attrs) for name, one in data.variables.items())]))
    for source in (node, store):
        host("report", source, "--out", tmp_path / "a.html")
        texts.append((tmp_path / "a.html").read_text(encoding="utf-8"))
    for folder, path in (
        (store, "/"),
        (store, "/node/yard"),
        (node, "/node/roof/explore"),
        (node, "/node/roof/pulses"),
    ):
        answer = create_app(folder).test_client().get(path, follow_redirects=True)
        assert answer.status_code == 200
        texts.append(answer.text)
    plain = re.sub(r"base64,[^\"]*|<style>.*?</style>", "", "\n".join(texts), flags=re.DOTALL)
    assert MARINE.findall(plain.replace(str(tmp_path), "")) == []
