"""`host inspect`."""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edge.console import JsonFlag, format_table, report
from edge.contracts.errors import PolarpulseError
from host.cli.reading import ArrayOption, ChannelsOption, LayoutOption, RateOption, UnitOption, reading_of

if TYPE_CHECKING:
    from edge.contracts.instrument import Instrument
    from edge.contracts.sidecar import Sidecar


def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A recording, a bundle or a shipped model.")],
    instrument: Annotated[
        str | None,
        typer.Option(metavar="INSTRUMENT", help="Read the recording as this instrument's, with its trigger."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw the recording's start, with its triggers.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Write a first instrument file, measured from the recording."),
    ] = None,
    array: ArrayOption = None,
    channels: ChannelsOption = None,
    rate_hz: RateOption = None,
    layout: LayoutOption = None,
    unit: UnitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Say how a recording is understood, or list a model's layers and what they cost.

    Example: host inspect scope.csv --plot scope.png --out my-rig.toml

    Example: host inspect algae.pulsemodel
    """
    from edge.contracts.bundle import SUFFIX
    from edge.contracts.instrument import load_instrument
    from host.readers.description import describe_lab_recording
    from host.readers.recordings import SUFFIXES
    from host.training.models import shipped_model

    suffix, reading = file.suffix.lower(), reading_of(array, channels, rate_hz, layout, unit)
    if suffix == SUFFIX or shipped_model(file) or (suffix not in SUFFIXES and zipfile.is_zipfile(file)):
        from host.training.model_summary import describe_any_model

        if instrument or plot or out or reading.model_fields_set:
            raise PolarpulseError(f"{file}: is a model, and these options are for recordings; leave them out")
        result = describe_any_model(file)
        report(result, _camera_text(result) if "networks" in result else _model_text(result), as_json)
        return
    if out and instrument:
        raise PolarpulseError(
            "--out writes an instrument file from the recording alone; leave out --instrument"
        )
    if out and (out.suffix.lower() != ".toml" or out.exists()):
        raise PolarpulseError(f"{out}: give --out a new name that ends in .toml")
    described = load_instrument(instrument) if instrument else None
    result = describe_lab_recording(file, described, reading)
    if plot or out:
        result |= _look(file, described, reading, plot, out)
    report(result, _recording_text(result), as_json)


def _look(
    file: Path, instrument: "Instrument | None", reading: "Sidecar", plot: Path | None, out: Path | None
) -> dict[str, Any]:
    from edge.acquire.effective_instrument import amend
    from edge.contracts.files import write_atomically
    from host.readers.first_look import Excerpt, bare_instrument, instrument_text, measure_trigger
    from host.readers.recordings import understand

    with understand(file, instrument, reading) as understood:
        excerpt, rate = Excerpt(understood), understood.rate
    if out and not rate:
        raise understood.request.refusal(
            "does not say its sample rate; give it, as with "
            + understood.request.settle("--rate", 200_000, sample_rate_hz=200_000)
        )
    if instrument:
        shown = understood.resolve(instrument)
        triggered = shown if understood.segmented or shown.pulse_samples else measure_trigger(excerpt, shown)
    else:
        bare = bare_instrument(understood, rate.hz if rate else 1)
        triggered = measure_trigger(excerpt, bare)
        shown = amend(triggered or bare, file, units_per_count=understood.scale.units_per_count or 1)
    found = excerpt.find(triggered) if triggered else None
    if plot:
        from host.readers.plot import plot_excerpt

        plot_excerpt(excerpt, shown, found, bool(rate or instrument), plot)
    if out and not triggered:
        raise PolarpulseError(
            f"{file}: no pulse stands out in its first {excerpt.frames:,} samples, so none can be measured; "
            "look at it with --plot, or use a denser sample"
        )
    if out and triggered:
        write_atomically(out, instrument_text(triggered).encode())
    trigger = triggered and {
        "pulses": len(found.flags) if found else 0,
        "samples_searched": excerpt.frames,
        "polarity": triggered.trigger.polarity,
        "channels": list(triggered.trigger_channels),
        "pulse_width_s": triggered.trigger.pulse_width_s if rate or instrument else None,
        "pulse_width_samples": triggered.pulse_samples,
    }
    return {"trigger": trigger, "plot": plot and str(plot), "out": out and str(out)}


def _recording_text(result: dict[str, Any]) -> str:
    samples = f"{result['samples']:,}" + (f" ({result['duration_s']:g} s)" if result["duration_s"] else "")
    if result["windows"] is not None:
        samples = f"up to {samples} in each of {result['windows']:,} cut windows"
    channels = ", ".join(result["channels"])
    if result["instrument_channels"]:
        channels += f", taken {result['matched']} for {', '.join(result['instrument_channels'])}"
    rate = "not stated, so the instrument's is used"
    if rate_hz := result["sample_rate_hz"]:
        rate = f"{rate_hz:,.10g} Hz ({result['rate_source'] or 'the instrument'})"
    unit = result["unit"] or "not stated, so the instrument's is used"
    facts = {
        "format": result["format"],
        "array": result["array"],
        "axes": ", ".join(result["axes"] or ()),
        "channels": channels,
        "not used": ", ".join(result["unused_channels"]),
        "time column": result["time_column"],
        "samples": samples,
        "samples lost": f"{result['samples_lost']:,}",
        "sample rate": rate,
        "sample type": result["sample_type"],
        "unit": f"steps of {result['units_per_count']:g} {unit}" if result["units_per_count"] else unit,
        "origin": result["origin"],
    }
    if trigger := result.get("trigger"):
        wide = (
            trigger["pulse_width_samples"] and f", about {trigger['pulse_width_samples']:,.0f} samples wide"
        )
        facts["pulses"] = (
            f"{trigger['pulses']:,} in the first {trigger['samples_searched']:,} samples: "
            f"{trigger['polarity']} on {', '.join(trigger['channels'])}{wide or ''}"
        )
    elif "trigger" in result:
        facts["pulses"] = "none stands out"
    written = [f"Wrote {result[key]}" for key in ("plot", "out") if result.get(key)]
    return "\n".join([_facts(facts), *result["notes"], *written])


def _model_text(result: dict[str, Any]) -> str:
    memory = result["memory"]
    facts = {
        "model": f"{result['model_id']} ({result['precision']})",
        "instrument": f"{result['instrument']} ({', '.join(result['channels'])})",
        "classes": ", ".join(result["classes"]),
        "training data": result["origin"],
        "memory": f"{memory['model_bytes']:,} bytes, and {memory['activation_bytes']:,} a pulse in a batch",
    }
    return f"{_facts(facts)}\n\n{_layer_table(result)}"


def _camera_text(result: dict[str, Any]) -> str:
    facts = {
        "model": f"{result['model_id']}, for `host {result['model_kind']}`",
        "classes": ", ".join(map(str, result["classes"])),
        "training data": result["origin"],
        "networks": ", ".join(result["networks"]) or "none",
    }
    parts = [_facts(facts)]
    for name, network in result["networks"].items():
        size = " x ".join(str(length or "any") for length in network["input_shape"])
        scale = "" if all(network["input_shape"]) else "; MACs and bytes below grow with the image"
        parts.append(
            f"{name}: takes {size}; {network['memory']['model_bytes']:,} bytes{scale}\n"
            + _layer_table(network)
        )
    return "\n\n".join(parts)


def _layer_table(network: dict[str, Any]) -> str:
    rows: list[list[object]] = [["layer", "output", "parameters", "MACs", "output bytes", "live bytes"]]
    for layer in network["layers"]:
        shape = " x ".join(map(str, layer["output_shape"]))
        figures = (layer[key] for key in ("parameters", "macs", "activation_bytes", "live_bytes"))
        rows.append([layer["type"], shape, *(f"{figure:,}" for figure in figures)])
    rows.append(["total", "", f"{network['parameters']:,}", f"{network['macs']:,}", "", ""])
    return format_table(rows)


def _facts(facts: dict[str, Any]) -> str:
    width = max(map(len, facts))
    return "\n".join(f"{name:{width}}  {value}" for name, value in facts.items() if value)
