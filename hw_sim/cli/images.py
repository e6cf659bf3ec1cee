"""`hw-sim defocused` and `hw-sim patterns`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from edge.console import JsonFlag, progress, report
from edge.contracts.errors import PolarpulseError
from hw_sim.cli.options import SeedOption

_PIXELS_PER_PARTICLE = 3000


def defocused(
    out: Annotated[Path, typer.Argument(metavar="DATA", help="A new folder, for the images and truth.csv.")],
    scene: Annotated[
        Literal["random", "stack", "flow"],
        typer.Option(help="Unrelated images, a calibration stack with stack.csv, or a sheared flow."),
    ] = "random",
    frames: Annotated[int, typer.Option(min=1, help="How many images.")] = 20,
    size: Annotated[int, typer.Option(min=64, max=4096, help="Their side in pixels.")] = 256,
    shape: Annotated[Literal["rings", "discs", "mixed"], typer.Option(help="Of particle images.")] = "mixed",
    diameters: Annotated[
        tuple[float, float] | None, typer.Option(metavar="MIN MAX", help="In pixels. Default: 3 64.")
    ] = None,
    particles: Annotated[int | None, typer.Option(min=0, max=50_000, help="About so many an image.")] = None,
    seed: SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Write simulated images of defocused particles, with their centres and diameters.

    \b
    Examples:
      hw-sim defocused data --frames 2000 --shape rings --diameters 12 40
      hw-sim defocused stack --scene stack
    """
    from hw_sim.images import defocus

    if diameters and scene != "random":
        raise PolarpulseError(f"--diameters: in a {scene} they follow from depth; leave the option out")
    if diameters and not 2 <= diameters[0] <= diameters[1] <= size:
        raise PolarpulseError(f"--diameters: give the smaller first, and both between 2 and {size} pixels")
    if scene == "random":
        images = defocus.scattered(frames, seed, size, diameters or defocus.DIAMETERS_PX, shape, particles)
    else:
        count = size**2 // _PIXELS_PER_PARTICLE if particles is None else particles
        images = (defocus.stack if scene == "stack" else defocus.flow)(frames, seed, size, shape, count)
    depths_um = defocus.stack_depths_um(frames) if scene == "stack" else None
    with progress("Simulating", frames) as advance:
        total = defocus.write_frames(out, images, depths_um, advance)
    result = {"path": str(out), "origin": "simulated", "frames": frames, "particles": total}
    report(result, f"Wrote {frames} images with {total} particles to {out} (simulated)", as_json)


def patterns(
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    per_class: Annotated[int, typer.Option(min=1, help="Frames of each kind.")] = 500,
    classes: Annotated[
        str, typer.Option(metavar="NAME,...", help="The kinds of particle.")
    ] = "droplet,latex,spore,soot,dust",
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same frames.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Write simulated angular scattering patterns for `host taos`, in a folder per class.

    Example: hw-sim patterns known --classes droplet,latex,spore --per-class 1000
    """
    from hw_sim.images.patterns import write_patterns

    kinds = list(dict.fromkeys(name.strip() for name in classes.split(",")))
    frames = per_class * len(kinds)
    with progress("Simulating", frames) as advance:
        defective = write_patterns(out, kinds, per_class, seed, advance)
    result = {"path": str(out), "origin": "simulated", "frames": frames, "defective": defective}
    report(result, f"Wrote {frames:,} simulated frames to {out}; {defective:,} are defective.", as_json)
