"""Reading a page without a browser."""

import base64
import html
import json
import re
from xml.etree import ElementTree


def row(page, name):
    """The lines of each cell in a table's row."""
    cells = re.search(rf"<tr><th>{re.escape(html.escape(name))}(<small>.*?)?</th>(.*?)</tr>", page)[2]
    return [re.split("</?small>", cell.replace("</small>", "")) for cell in re.findall(r">(.*?)</td>", cells)]


def firsts(page, name):
    return [cell[0] for cell in row(page, name)]


def charts(page):
    return [json.loads(one) for one in re.findall(r"data-chart='([^']*)'", page)]


def chart(page, title):
    """The first with this title."""
    return next(one for one in charts(page) if one["title"] == title)


def data(chart, name):
    return next(one["values"] for one in chart["spec"]["data"] if one["name"] == name)


def drawn_texts(page):
    """Of each chart of a saved page."""
    found = (base64.b64decode(one) for one in re.findall(r'</figcaption><img [^>]*base64,([^"]+)', page))
    return [[text.strip() for text in ElementTree.fromstring(svg).itertext()] for svg in found]
