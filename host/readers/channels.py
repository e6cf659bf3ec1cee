"""Matching a file's columns to an instrument's channels: by name, or by position if the names say nothing."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from edge.contracts.instrument import MAX_CHANNELS
from host.readers.headings import split_unit, squeezed
from host.readers.sheet import Request, Sheet, listed

# What cards, oscilloscopes and programs call an input that nobody has named.
_INPUT = r"(ch|chan|channel|kanal|canal|canale|voie|kanaal|input|trace|col|column)"
_SAYS_NOTHING = re.compile(
    rf"{_INPUT}?[a-h]|(c?dev\d+|cdaq\d+mod\d+|pxi\d+slot\d+)?ai\d+|channel\d+data"
    rf"|({_INPUT}|c|v|y|f|in|ain|adc|arr|var|untitled|unbenannt|unnamed|voltage|spannung|volts?|values?|data"
    r"|signal|ampl|amplitude(plot)?|analog)?\d*|(first|second|third|fourth|fifth|sixth|seventh|eighth)cha(n|nnel)?"
)


def natural(name: str) -> tuple[str, str]:
    """Sorts `run-10` after `run-9`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _loosely(name: str) -> str:
    """R writes `FL Red` as `FL.Red`. A sign before a number is kept, since -45 is not +45."""
    return re.sub(r"[\s._/:]|-(?!\d)", "", _folded(name))


_FORMS: tuple[Callable[[str], str], ...] = (str, _folded, _loosely)


def columns_named(name: str, headings: Sequence[str]) -> list[int]:
    """The closest matches there are: exact, then in another case, then with other punctuation."""
    for form in _FORMS:
        for candidates in (headings, [split_unit(heading)[0] for heading in headings]):
            if found := [k for k, each in enumerate(candidates) if each and _same(form(each), form(name))]:
                return found
    return []


def _same(heading: str, name: str) -> bool:
    """A letter that the file's code page lost stands for any that is not ASCII."""
    return len(heading) == len(name) and all(
        own == other or (own == "\ufffd" and not other.isascii())
        for own, other in zip(heading, name, strict=True)
    )


def signal_names(sheet: Sheet, signals: list[int], request: Request) -> list[str]:
    """The file's own headings, unless the sidecar gives other names."""
    headings, given = [sheet.columns[k].name for k in signals], request.stated.channels
    if given is None or all(columns_named(name, headings) for name in given):
        return headings
    if len(given) != len(headings):
        raise request.refusal(
            f"has {_counted(len(headings))} but its sidecar has {len(given)}; list every channel of the file "
            'in "channels"'
        )
    return list(given)


def shown_names(headings: Sequence[str]) -> list[str]:
    """Names fit for an instrument file: without units, none empty and no two alike."""
    names = [split_unit(heading)[0][:100] or f"ch{k}" for k, heading in enumerate(headings)]
    return names if len(set(names)) == len(names) else [f"ch{k}" for k in range(len(names))]


def choose_channels(headings: list[str], request: Request) -> tuple[list[int], str | None]:
    """Indices into `headings`, in the instrument's order, and how they were matched."""
    wanted, picked = request.wanted, request.stated.columns
    if picked is not None:
        chosen, how = [_picked(str(name), headings, request) for name in picked], "as stated"
        if len(set(chosen)) < len(chosen):
            raise request.refusal(f"{listed(picked)} names one channel twice; give each once")
        if wanted and len(chosen) != len(wanted):
            raise request.refusal(f"{_counted(len(chosen))} chosen for {listed(wanted)}; choose one for each")
    elif wanted:
        chosen, how = _matched(headings, request)
    else:
        chosen, how = list(range(len(headings))), ""
    if len(chosen) > MAX_CHANNELS:
        raise request.refusal(
            f"has {_counted(len(chosen))}, and the limit is {MAX_CHANNELS}; choose some, as with "
            f"{request.settle('--channels', '1,2', columns=[1, 2])}"
        )
    return chosen, how or None


def _picked(name: str, headings: list[str], request: Request) -> int:
    found = columns_named(name, headings) or columns_named(name, shown_names(headings))
    if len(found) == 1:
        return found[0]
    if re.fullmatch(r"[0-9]{1,6}", name) and 1 <= int(name) <= len(headings):
        return int(name) - 1
    raise request.refusal(
        f"has {'more than one' if found else 'no'} channel {name!r}; choose among "
        f"{listed(shown_names(headings))}, or by number from 1 to {len(headings)}"
    )


def _matched(headings: list[str], request: Request) -> tuple[list[int], str]:
    wanted, names = request.wanted, shown_names(headings)
    found = [columns_named(name, headings) for name in wanted]
    for name, columns in zip(wanted, found, strict=True):
        if len(columns) > 1:
            raise request.refusal(f"has more than one column '{name}'; {_choice(names, request)}")
    if all(found) and len({columns[0] for columns in found}) == len(found):
        return [columns[0] for columns in found], "by name"
    bare = [squeezed(split_unit(heading)[0]) for heading in headings]
    if any(found) or not all(map(_SAYS_NOTHING.fullmatch, bare)):
        missing = next((name for name, columns in zip(wanted, found, strict=True) if not columns), wanted[-1])
        raise request.refusal(
            f"has no column for channel '{missing}': its channels are {listed(names)}; "
            f"{_choice(names, request)}"
        )
    if len(headings) != len(wanted):
        own = f" ({listed(names)})" if any(headings) else ""
        raise request.refusal(
            f"has {_counted(len(headings))}{own} but the instrument has {len(wanted)}; "
            f"{_choice(names, request)}"
        )
    stems = {re.sub(r"\d+$|[a-h]$", "", name) for name in bare}
    if len(stems) == 1 and bare != sorted(bare, key=natural):
        raise request.refusal(f"its channels {listed(names)} are out of order; {_choice(names, request)}")
    return list(range(len(wanted))), "by position"


def _choice(names: list[str], request: Request) -> str:
    count = len(request.wanted)
    if len(names) < count:
        return "use the instrument that made this recording"
    example = [str(k + 1) if "," in name else name for k, name in enumerate(names[:count])]
    settle = request.settle("--channels", ",".join(example), columns=example)
    return f"say which are {listed(request.wanted)}, in that order, as with {settle}"


def _counted(channels: int) -> str:
    return f"{channels:,} channel{'s' * (channels != 1)}"
