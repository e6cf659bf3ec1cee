"""Pages that need no network and run no script. Whatever goes in as text is escaped here."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2530; background: #fff; max-width: 64rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.7rem; line-height: 1.2 }
h2 { font-size: 1.2rem; margin-top: 2.4rem; border-bottom: 1px solid #d5d9de; break-after: avoid }
img { display: block; max-width: 100%; margin: .5rem 0 }
aside { background: #fff4d6; border-left: 4px solid #d99a00; padding: .5rem 1rem; margin: .6rem 0 }
aside.urgent { background: #fde4e1; border-color: #c62d1f }
figure { margin: 0 0 1rem; overflow-x: auto }
figcaption { font-weight: 600 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: right; vertical-align: top; border-bottom: 1px solid #e4e7eb }
thead th { vertical-align: bottom; border-color: #9aa3ad }
td { white-space: nowrap }
tr > :first-child { padding-left: 0 }
tr > :first-child, .words { text-align: left; white-space: normal }
tbody th { font-weight: normal }
section { display: flex; flex-wrap: wrap; gap: 0 1.5rem; align-items: flex-start }
dl { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0 }
dl div { flex: 1 1 8rem; background: #f2f5f8; border-radius: 6px; padding: .6rem .9rem }
dt, small { color: #55606c; font-size: 13px }
dd { margin: 0; font-size: 1.35rem; font-weight: 600 }
"""


def page(title: str, parts: Iterable[str]) -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{escape(title)}</title>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<style>{_STYLE}</style></head><body>\n{element('h1', title)}\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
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
    return f'<aside class="urgent">{escape(text)}</aside>'


def tiles(facts: dict[str, object]) -> str:
    boxes = (f"<div>{element('dt', name)}{element('dd', value)}</div>" for name, value in facts.items())
    return f"<dl>{''.join(boxes)}</dl>"


def image(svg: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{b64encode(svg).decode()}">'


def side_by_side(figures: Iterable[str]) -> str:
    return f"<section>{''.join(figures)}</section>"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "", words: int = 0) -> str:
    """The `words` columns after the first are set to the left."""

    def line(tag: str, values: Sequence[object]) -> str:
        left = (f'<{tag} class="words">{escape(str(value))}</{tag}>' for value in values[1 : 1 + words])
        right = (element(tag, value) for value in values[1 + words :])
        return f"<tr>{element('th', values[0])}{''.join(left)}{''.join(right)}</tr>"

    return (
        f"<figure>{caption and element('figcaption', caption)}<table><thead>{line('th', header)}</thead>"
        f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table></figure>"
    )
