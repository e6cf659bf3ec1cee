"""The parts of a page, and saved pages, which need no network and run no script. Text is escaped here."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from html import escape, unescape
from pathlib import Path

from jinja2.utils import htmlsafe_json_dumps

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing, write_atomically
from host.web.vega import PAGE_PX, Chart, Spec, as_file, as_svg, standalone

STYLE = Path(__file__).with_name("page.css")


def page(title: str, parts: Iterable[str]) -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{escape(title)}</title>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<style>{STYLE.read_text('utf-8')}</style></head><body><main>\n{element('h1', title)}\n"
        + "\n".join(parts)
        + "\n</main></body></html>\n"
    )


@contextmanager
def saving_page(path: Path) -> Iterator[Callable[[str], object]]:
    """Yield a function that saves a page. A path that will not do is refused before the work, not after."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise PolarpulseError(f"{path}: the report is a web page; give a name that ends in .html")
    with replacing(path) as scratch:
        scratch.touch()
        yield lambda text: scratch.write_text(text, encoding="utf-8")


def element(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def alarm(text: str) -> str:
    return f'<aside class="fail">{escape(text)}</aside>'


def tiles(facts: dict[str, object]) -> str:
    boxes = (f"<div>{element('dt', name)}{element('dd', value)}</div>" for name, value in facts.items())
    return f"<dl>{''.join(boxes)}</dl>"


def side_by_side(parts: Iterable[str]) -> str:
    return f"<section>{''.join(parts)}</section>"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "", words: int = 0) -> str:
    """The `words` columns after the first are set to the left. A cell's further lines are set small."""

    def cell(tag: str, value: object, is_words: bool) -> str:
        first, *notes = str(value).split("\n")
        text = escape(first) + "".join(element("small", note) for note in notes)
        return f'<{tag} class="words">{text}</{tag}>' if is_words else f"<{tag}>{text}</{tag}>"

    def line(tag: str, values: Sequence[object]) -> str:
        cells = (cell(tag if at else "th", value, 0 < at <= words) for at, value in enumerate(values))
        return f"<tr>{''.join(cells)}</tr>"

    return (
        f"<table>{caption and element('caption', caption)}<thead>{line('th', header)}</thead>"
        f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    )


def image(svg: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{b64encode(svg).decode()}">'


def figures(charts: Iterable[Chart], live: bool = False) -> str:
    """A grid of charts, drawn here, or if `live` by the dashboard's script. Keys that agree are joined."""
    charts = list(charts)
    joined = {name: colour for chart in charts for name, colour in chart.key.items()}
    colours = [colour for colour in joined.values() if colour]
    is_shared = len(set(colours)) == len(colours) and all(one.key.items() <= joined.items() for one in charts)
    is_shared &= len(charts) > 1
    drawn = (_figure(chart, live, "" if is_shared else _key(chart.key)) for chart in charts)
    return f'<div>{_key(joined) * is_shared}<div class="charts">{"".join(drawn)}</div></div>'


def _figure(chart: Chart, live: bool, key: str) -> str:
    caption = f"{element('strong', chart.title)} {element('small', chart.unit)}"
    if live:
        caption += "".join(f'<button data-save="{kind}">{kind.upper()}</button>' for kind in ("png", "pdf"))
        if readings := chart.readings:
            caption += f"<output data-readings='{_json(readings)}'>{escape(readings[-1])}</output>"
        body = f'<div class="plot" tabindex="0" role="img" aria-label="{escape(chart.title)}"></div>'
    else:
        # The style sheet shows the one that suits the screen or the paper.
        specs = [chart.spec, *[chart.spec | {"width": PAGE_PX}] * (chart.shape == "wide")]
        body = "".join(image(as_svg(spec).encode(), chart.title) for spec in specs)
    kept = _json(vars(replace(chart, readings=())))
    content = f"<figcaption>{caption}</figcaption>{body}{key}"
    return f"<figure class='{chart.shape}' data-chart='{kept}'>{content}</figure>"


def _json(value: object) -> str:
    return str(htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False))


def _key(colours: Mapping[str, str]) -> str:
    swatch = '<svg><rect width="100%" height="100%" fill="{}"/></svg>'
    entries = (f"<span>{fill and swatch.format(fill)}{escape(name)}</span>" for name, fill in colours.items())
    return f'<p class="key">{"".join(entries)}</p>' if colours else ""


def charts_in(text: str) -> Iterator[tuple[str, Spec | str]]:
    """The title of each chart of a page, with its specification or, if it has none, its SVG."""
    either = r"<figure [^<>]*data-chart='([^']*)'.*?</figure>|<img alt=\"([^\"]*)\" src=\"[^,]*,([^\"]*)"
    for kept, description, svg in re.findall(either, text, re.DOTALL):
        chart = Chart(**json.loads(kept)) if kept else None
        yield (chart.title, standalone(chart)) if chart else (unescape(description), b64decode(svg).decode())


def figure_name(title: str, kind: str) -> str:
    return "-".join(re.findall(r"\w+", title.lower()) or ["chart"])[:60] + f".{kind}"


def save_charts(page: Path, out: Path, kind: str) -> list[Path]:
    """Each chart of a saved page as a file in `out`, numbered in the page's order."""
    try:
        charts = enumerate(charts_in(page.read_text("utf-8")), start=1)
        files = {figure_name(f"{at:02} {title}", kind): as_file(one, kind) for at, (title, one) in charts}
    except (ValueError, TypeError, KeyError):
        files = {}
    if not files:
        raise PolarpulseError(f"{page}: holds no chart that can be read; give a page that `host` wrote")
    for name, content in files.items():
        write_atomically(out / name, content)
    return [out / name for name in files]
