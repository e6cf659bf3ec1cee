"""The pages in Chromium: by mouse, finger and keyboard, on a phone, on paper, and with the server gone."""

import base64
import re
import socket
import subprocess
from dataclasses import replace
from itertools import cycle
from urllib.parse import parse_qs, urlsplit

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from edge.records.intervals import Aggregator
from host.cli.main import app as command
from host.explore.gates import read_gate
from host.store.filters import ALL_TIME
from host.web.dashboard import app
from host.web.node_report import write_node_report
from tests.host.export.nodes import MARKUP
from tests.host.web.browser import chromium, drag, hosting, resize, settle, texts, visit
from tests.host.web.dashboard.seasons import add_minutes, restart_at
from tests.support.programs import needs
from tests.support.sshd import running_sshd
from tests.support.waiting import wait_for

BEADS = "polystyrene-10um"
FITS = "return document.documentElement.scrollWidth <= arguments[0]"


@pytest.fixture(scope="module")
def shared_browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def show():
    """One address for all, so that the browser fetches and compiles Vega once."""
    with hosting() as show:
        yield show


@pytest.fixture
def browser(shared_browser):
    # Low, as only the charts in sight are drawn.
    resize(shared_browser, 1000, 600)
    shared_browser.get_log("browser")
    yield shared_browser
    shared_browser.get("about:blank")


@pytest.fixture
def rows(node):
    """The node has ten minutes, and a gap from the seventh to the ninth."""
    rows = restart_at(node)
    add_minutes(node, [*range(7), 9], lambda at: rows[at % len(rows)])
    return rows


def when(browser):
    return texts(browser, "#when output")[0]


def asked(browser, key):
    return parse_qs(urlsplit(browser.current_url).query).get(key, [""])[0]


def press(browser, *keys, held=None):
    actions = ActionChains(browser, duration=0)
    (actions.key_down(held).send_keys(*keys).key_up(held) if held else actions.send_keys(*keys)).perform()
    settle(browser)


def printed(browser, folder):
    (folder / "a.pdf").write_bytes(base64.b64decode(browser.print_page()))
    return subprocess.check_output(["pdftotext", "-raw", folder / "a.pdf", "-"], text=True)


def test_mouse_and_keyboard_read_and_zoom_while_the_page_renews(node, rows, browser, show):
    address = show(node)
    visit(browser, address)
    assert MARKUP in texts(browser, "figcaption strong")
    assert (texts(browser, "h1 small"), texts(browser, "img, strong b")) == (["<img src=x> it's"], [])
    assert "origin: simulated" in texts(browser, ".plot text")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(r => r.name)")
    assert {name.startswith(address) for name in loaded} == {True}

    drag(browser, 0, [(0.8, 0.5)])
    assert ("00:07:00 to 00:09:00" in when(browser), texts(browser, "figure output")[0]) == (
        True,
        "no data",
    )
    press(browser, Keys.HOME, Keys.RIGHT)
    assert "00:01:00 to 00:02:00" in when(browser)
    press(browser, Keys.RIGHT, Keys.RIGHT, held=Keys.SHIFT)
    press(browser, Keys.ENTER)
    assert (asked(browser, "start")[11:19], asked(browser, "end")[11:19]) == ("00:01:00", "00:03:59")
    assert browser.execute_script("return [spans().length, document.activeElement.className]") == [
        3,
        "plot",
    ]

    # A press, the focus and a selection outlast a renewal that changes the page.
    link = browser.find_element("link text", "all")
    ActionChains(browser, duration=0).click_and_hold(link).perform()
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('h1'))")
    add_minutes(node, range(10, 20), lambda _: rows[0] | {"faults": 32})
    browser.execute_script("return refresh()")
    assert "Latest interval: fouling" in " ".join(texts(browser, ".notice"))
    assert browser.switch_to.active_element == link
    assert "north" in browser.execute_script("return getSelection().toString()")
    ActionChains(browser, duration=0).release().perform()
    settle(browser)
    assert (asked(browser, "start"), "00:19:00 to 00:20:00" in when(browser)) == ("", True)

    drag(browser, 0, [(0.26, 0.5), (0.5, 0.5)])
    assert asked(browser, "start").startswith("2026-04-01T00:05")
    assert browser.get_log("browser") == []


def test_on_a_phone_a_finger_reads_and_only_the_button_zooms(node, rows, browser, show):
    resize(browser, 390, 600)
    address = show(node)
    visit(browser, address)
    assert browser.execute_script(FITS, 390)
    drag(browser, 0, [(0.25, 0.5)], "touch")
    assert "00:02:00 to 00:03:00" in when(browser)
    drag(browser, 0, [(0.12, 0.5), (0.3, 0.5), (0.45, 0.5)], "touch")
    assert ("00:04:00 to 00:05:00" in when(browser), asked(browser, "start")) == (True, "")
    scrolled = browser.execute_script("return refresh().then(() => scrollY)")
    assert scrolled > 100
    browser.find_element("id", "choose").click()
    settle(browser)
    assert asked(browser, "start").startswith("2026-04-01T00:01")

    # A minute in ten days is a dot, which a finger misses by a little.
    add_minutes(node, [7200, 14_400], lambda _: rows[0])
    visit(browser, address)
    for x, words in ((0.49, "06 Apr 2026 00:00:00 to 00:01:00"), (0.4, "no data")):
        drag(browser, 0, [(x, 0.5)], "touch")
        assert words in when(browser)


def test_a_gate_is_drawn_by_finger_narrowed_by_keys_and_saved(bloom, browser, show, tmp_path):
    def selected():
        return int(re.search(r"(\d+) sampled", texts(browser, "#count")[0])[1])

    resize(browser, 390, 600)
    address = show(bloom, gates=tmp_path, may_write=True)
    visit(browser, f"{address}buoy/bay/explore")
    assert browser.execute_script(FITS, 390)
    whole, box = selected(), [(0.6, 0.02), (0.99, 0.02), (0.99, 0.98), (0.6, 0.98)]
    drag(browser, 1, box, "touch")
    assert (0 < (bright := selected()) < whole / 2, texts(browser, "#selection th")[0]) == (True, BEADS)
    # Corner by corner, it replaces the first.
    for corner in (*box, box[0]):
        drag(browser, 1, [corner])
    assert selected() == pytest.approx(bright, abs=3)

    axis = Select(browser.find_element("name", "x"))
    for name in ("width_s", "dop"):
        axis.select_by_visible_text(name)
        settle(browser)
    browser.back()
    wait_for(lambda: browser.find_element("name", "x").get_property("value") == "width_s")
    settle(browser)
    browser.execute_script("all('.plot')[0].focus(); return drawAll()")
    corners = [*[Keys.UP] * 7, Keys.SPACE, *[Keys.DOWN] * 14, Keys.SPACE, *[Keys.LEFT] * 9, Keys.SPACE]
    press(browser, *corners, *[Keys.UP] * 14, Keys.SPACE, Keys.ENTER, held=Keys.SHIFT)
    assert 0 < selected() < bright
    drag(browser, 2, [(0.5, 0.5), (0.75, 0.5)])
    assert asked(browser, "start").startswith(("2026-06-01T00:00:05", "2026-06-01T00:00:06"))

    name = browser.find_element("name", "name")
    name.send_keys("total", Keys.ENTER)
    wait_for(lambda: "cannot name" in name.get_property("validationMessage"))
    name.send_keys(" beads", Keys.ENTER)
    wait_for(lambda: texts(browser, "#saved a") == ["total beads"])
    assert [one.x for one in read_gate(tmp_path / "total beads.toml").polygons] == ["height", "width_s"]
    assert texts(browser, "#commands code")[0].startswith(f"host gate {bloom} ")


@needs("pdftotext")
def test_the_dashboard_prints_every_chart_whole(recorded, browser, show, tmp_path):
    resize(browser, 1600, 300)
    visit(browser, show(recorded))
    assert printed(browser, tmp_path).count("origin: simulated") == len(texts(browser, "figure"))


def test_a_page_says_when_its_server_has_stopped_or_hangs(node, browser):
    with hosting() as show:
        address = show(node)
        visit(browser, f"{address}buoy/north/pulses")
        assert texts(browser, ".plot image") == [""]
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('h1')); refresh(true)")
    wait_for(lambda: "No answer since" in "".join(texts(browser, ".stale #freshness")))
    # A server that takes the request and never answers.
    with socket.create_server(("127.0.0.1", urlsplit(address).port)):
        script = """hasFailed = false; refresh(true);
            const stale = (ms) => ((asked.at -= ms), showFreshness(), all(".stale").length);
            return [stale(0), stale(PATIENCE_MS + 1)]"""
        assert browser.execute_script(script) == [0, 1]


@needs("ssh", "sshd", "ssh-keygen")
def test_a_node_by_ssh_is_shown_as_a_copy(node, browser, show, tmp_path, monkeypatch):
    def serve(folder, listen, port, **options):
        visit(browser, show(folder, **options))

    monkeypatch.setattr(app, "serve", serve)
    (tmp_path / "sshd").mkdir()
    with running_sshd(tmp_path / "sshd") as sshd:
        for name, value in sshd.environment.items():
            monkeypatch.setenv(name, value)
        command(["dashboard", sshd.address(node)], standalone_mode=False)
    (text,) = texts(browser, "main")
    assert f"A copy, taken from {sshd.address(node)} at " in text
    assert ("not running" in text, "Storage leftnot known" in " ".join(text.split())) == (False, True)
    assert "origin: simulated" in texts(browser, ".plot text")


@needs("pdftotext")
def test_thirty_long_names_print_whole_and_read_on_a_phone(recorded, browser, tmp_path, monkeypatch):
    names = [f"Pseudo-nitzschia_delicatissima_{at:02}_strain_from_the_outer_harbour" for at in range(30)]
    names[0], estimate = MARKUP, Aggregator.estimate

    def with_thirty(*arguments):
        one = estimate(*arguments)
        return replace(one, classes=dict(zip(names, cycle(one.classes.values()))))

    monkeypatch.setattr(Aggregator, "estimate", with_thirty)
    write_node_report(recorded, ALL_TIME, tmp_path / "a.html")
    resize(browser, 390)
    browser.get((tmp_path / "a.html").as_uri())
    assert browser.execute_script(FITS, 390)
    assert texts(browser, "figcaption strong")[1:31] == texts(browser, "tbody th")[1:31] == names
    # Their text is set at 10 and 11 px.
    script = "return [...document.images].filter(x => x.offsetParent).map(x => x.width / x.naturalWidth)"
    assert min(browser.execute_script(script)) >= 1

    # The columns' headings stay in sight.
    script = """const rows = document.querySelector("table").rows;
        rows[20].scrollIntoView();
        return rows[0].getBoundingClientRect()"""
    assert browser.execute_script(script)["top"] == pytest.approx(0, abs=2)

    paper = printed(browser, tmp_path)
    joined = "".join(paper.split())
    for cell in texts(browser, "main > table:first-of-type :is(th, small)"):
        assert "".join(cell.split()) in joined
    # No chart is parted from its title or its time axis.
    for sheet in paper.split("\f"):
        if "Flags and alerts" in sheet:
            break
        assert len(re.findall(r"(?<!Particles) per mL", sheet.replace("\n", " "))) == sheet.count("UTC, from")
    assert paper.count("UTC, from") == 32 + 1 + 4
