"""`edge doctor`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import typer

from edge.bench.findings import Finding
from edge.cli.options import NodeArgument, SecondsOption, SourceOption
from edge.console import JsonFlag, report

DEFAULT_SECONDS = 3.0


def doctor(
    node: NodeArgument,
    source: SourceOption = None,
    seconds: SecondsOption = DEFAULT_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Check this unit's wiring, signal and model, time it, and say how to fix what is wrong.

    It changes no record, and exits with 1 if a check fails.

    Example: edge doctor buoy
    """
    from edge.bench.doctor import Doctor

    examination, findings = Doctor(node, source, seconds or DEFAULT_SECONDS), []
    for finding in examination.examine():
        findings.append(finding)
        if not as_json:
            print(_describe(finding), flush=True)
    passed = all(finding.status != "failed" for finding in findings)
    line = _summarise(examination.figures, findings)
    result = {"ok": passed, "findings": list(map(asdict, findings)), **examination.figures, "summary": line}
    report(result, f"\nTo report how this board does, send in this line:\n{line}", as_json)
    raise typer.Exit(0 if passed else 1)


def _describe(finding: Finding) -> str:
    status = finding.status.upper() if finding.fix else finding.status
    text = f"{status:8} {finding.check:10} {finding.found}"
    return f"{text}\n{'':8} {'fix:':>10} {finding.fix}" if finding.fix else text


def _summarise(figures: Mapping[str, Any], findings: Sequence[Finding]) -> str:
    """The unit and what was measured, with no path, host name or site in it."""
    parts = [
        "polarpulse {version}",
        "{board}",
        "{machine}, kernel {kernel}, Python {python}",
        "{source}",
        "SCLK {spi_hz:,} Hz",
        "origin {origin}",
        "{achieved_rate_hz:,.0f} of {sample_rate_hz:,.0f} samples/s",
        "read {read_us:.1f} us",
        "jitter {jitter_us:.2f} us",
        "longest wait {longest_interval_us:,.0f} us",
        "{samples_read:,} read, {samples_lost:,} lost",
        "{bad_frames:,} damaged",
        "model {model_id}",
        "headroom {headroom_particles_per_s:,.0f} particles/s",
    ]
    known = {key: value for key, value in figures.items() if value is not None}
    filled = []
    for part in parts:
        with suppress(KeyError):
            filled.append(part.format_map(known))
    verdicts = [
        f"{status}: {', '.join(checks)}"
        for status in ("failed", "warning")
        if (checks := dict.fromkeys(finding.check for finding in findings if finding.status == status))
    ]
    return " | ".join(filled + (verdicts or ["no fault found"]))
