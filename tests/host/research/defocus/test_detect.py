"""The shipped detector, through the commands."""

import json
import runpy
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from typer import BadParameter

from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from host.cli import defocus as commands
from host.research.defocus.dataset import CIRCLE_COLUMNS, read_dataset, read_rows
from host.research.defocus.depth import DepthCurve
from host.research.defocus.detector import DefocusManifest, load_detector
from host.research.defocus.evaluation import match
from host.research.defocus.tracking import link_tracks
from host.training.models import load_model, shipped_models
from hw_sim.cli.main import defocused
from tests.host.research.defocus.drawn import CROSSING, drawn
from tests.host.research.defocus.measured import MeasuredStack


@pytest.fixture(scope="module")
def detector():
    return load_detector()


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    defocused(folder / "stack", "stack", frames=9, shape="rings")
    defocused(folder / "flow", "flow", frames=8, shape="rings", seed=1)
    commands.calibrate(folder / "stack/stack.csv", folder / "depth.json")
    return folder


def saved(path, pixels):
    Image.fromarray(pixels).save(path)
    return path


def assert_finds(found, truth, within_px):
    assert len(found) == len(truth)
    assert found[match(found, truth), :3] == pytest.approx(truth, abs=within_px)


def test_detect_needs_no_option_and_no_tensorflow(tmp_path):
    script = "import sys, atexit; atexit.register(lambda: print('tensorflow' in sys.modules))\n"
    script += "from host.cli.main import main; main()"
    image, out = saved(tmp_path / "frame.tif", drawn(CROSSING)), tmp_path / "found.csv"
    arguments = [sys.executable, "-c", script, "defocus", "detect", image, "--out", out]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert (done.stdout.splitlines()[-1], done.stderr) == ("False", "")
    assert_finds(pd.read_csv(out)[[*CIRCLE_COLUMNS, "score"]].to_numpy(), CROSSING, 0.15)


@pytest.mark.parametrize("shape", ["rings", "discs"])
@pytest.mark.parametrize("noise", [0, 10, 60])
@pytest.mark.parametrize("change", [np.asarray, np.invert, lambda pixels: (pixels // 8).astype(np.uint8)])
def test_any_contrast_depth_and_noise(detector, shape, noise, change):
    assert_finds(detector(change(drawn(CROSSING, shape, noise=noise))), CROSSING, 1)


def test_particles_on_the_seams_of_a_large_image_are_found_once(detector):
    circles = np.array(
        [[x, 30 + 50 * row, 30] for row, x in enumerate([1015, 1023.5, 1023.9, 1024, 1024.1, 2060])]
    )
    assert_finds(detector(drawn(circles, size=(333, 2101))), circles, 0.2)


def test_binning_reaches_larger_particles():
    circles = np.array([[120.4, 130.7, 110], [170.2, 150.3, 90]])
    assert_finds(load_detector(binning=3)(drawn(circles, size=(301, 302))), circles, 0.6)
    assert not len(load_detector(binning=3)(np.ones((2, 50))))


@pytest.mark.parametrize("shape", ["rings", "discs"])
@pytest.mark.parametrize("scale", [1, 3])
def test_large_particles_choose_their_own_binning(detector, shape, scale):
    circles = scale * np.array([[100.4, 110.7, 120], [160.2, 150.3, 90], [240, 50, 30]])
    assert_finds(detector(drawn(circles, shape, (250 * scale, 300 * scale))), circles, scale)


def test_one_large_patch_does_not_hide_many_small_particles(detector):
    small = np.array([[x, y, 5] for x in range(20, 400, 30) for y in range(20, 140, 30)], float)
    found = detector(drawn([*small, [200, 290, 180]], "discs", (400, 400)))
    assert (match(found, small) >= 0).all()


def test_glare_is_dropped_and_a_particle_on_it_is_kept(detector):
    rows, columns = np.ogrid[:256, :256]
    glare = sum(
        300 * np.exp(-((columns - x) ** 2 + (rows - 128) ** 2) / w**2) for x, w in ((50, 22), (170, 50))
    )
    circles = np.array([[190.0, 150, 24]])
    assert_finds(detector(drawn(circles, size=(256, 256)) + glare), circles, 1)


def test_a_bare_gradient_is_no_large_particle(detector):
    assert not len(detector(np.tile(np.rint(20 + np.arange(500) / 5), (400, 1)).astype(np.uint8)))


def test_vignetting_is_no_large_particle(detector):
    rows, columns = np.ogrid[-1:1:400j, -1:1:400j]
    pixels = (1500 - drawn(CROSSING + np.array([130, 130, 0]), "discs", (400, 400))) * (
        1 - 0.3 * (rows**2 + columns**2)
    )
    assert_finds(detector(pixels), CROSSING + np.array([130, 130, 0]), 1)


def test_the_shipped_detector_agrees_with_its_card_and_is_no_pulse_model(detector):
    folder = shipped_models("defocus")["defocus"].parent
    assert "\n\n**Trained on simulation.**" in (folder / "README.md").read_text(encoding="utf-8")
    plan = runpy.run_path(str(folder / "recipe.py"))["PLAN"]
    assert asdict(plan).items() <= detector.manifest.training.items()
    assert detector.manifest.origin == "simulated"
    assert "defocus" not in shipped_models()
    with pytest.raises(PolarpulseError, match="host defocus"):
        load_model("defocus")


@pytest.mark.parametrize("pixels", [np.zeros((1, 1)), np.full((90, 7), 255), drawn([], size=(300, 300))])
def test_an_image_of_nothing_gives_an_empty_table(tmp_path, capsys, pixels):
    commands.detect(saved(tmp_path / "blank.png", pixels.astype(np.uint16)), tmp_path / "found.csv")
    table = pd.read_csv(tmp_path / "found.csv")
    assert table.empty
    assert {*CIRCLE_COLUMNS, "score"} <= set(table)
    assert "no particles found" in capsys.readouterr().err


def test_an_unreadable_image_leaves_no_table(tmp_path):
    saved(tmp_path / "1.png", drawn(CROSSING))
    (tmp_path / "2.png").write_text("not an image")
    with pytest.raises(PolarpulseError, match=r"2\.png: not a PNG"):
        commands.detect(tmp_path, tmp_path / "found.csv")
    assert not (tmp_path / "found.csv").exists()


def test_tracks_recover_a_sheared_flow(rig, tmp_path):
    out = tmp_path / "tracks.parquet"
    commands.track(rig / "flow", out, frame_rate_hz=100, pixel_um=2, calibration=rig / "depth.json")
    table = pd.read_parquet(out)
    tracks = (
        table.groupby("track").filter(lambda rows: len(rows) == 8).groupby("track").mean(numeric_only=True)
    )
    assert len(tracks) >= 15
    # Each frame: 0.05 px along x for each um of starting depth, 0.5 px along y and 0.2 um along z.
    errors = np.hypot(tracks["vx_um_per_s"] - 10 * (tracks["z_um"] - 0.7), tracks["vy_um_per_s"] - 100)
    assert errors.median() < 10
    # Speeds are 200 to 600. The worst tracks are of a ring that slides inside another, or out of the frame.
    assert errors.max() < 80
    assert tracks["vz_um_per_s"].median() == pytest.approx(20, abs=5)


def test_a_track_bridges_a_frame_in_which_it_is_unseen(tmp_path):
    pages = [Image.fromarray(drawn([[x, 50, 20]] if x else [])) for x in (40, 42, None, 46)]
    pages[0].save(tmp_path / "film.tif", save_all=True, append_images=pages[1:])
    commands.track(tmp_path / "film.tif", tmp_path / "tracks.csv")
    table = pd.read_csv(tmp_path / "tracks.csv")
    assert (table["frame"].tolist(), table["track"].nunique()) == ([0, 1, 3], 1)
    assert table["vx_px_per_frame"].to_numpy() == pytest.approx(2, abs=0.1)


def test_tracking_nothing_and_its_refusals(tmp_path):
    defocused(tmp_path / "blank", "flow", frames=2, particles=0)
    commands.track(tmp_path / "blank", tmp_path / "tracks.csv")
    assert pd.read_csv(tmp_path / "tracks.csv").empty
    defocused(tmp_path / "dense", "flow", frames=2, particles=60)
    with pytest.raises(PolarpulseError, match="too many particles lie within 500 px"):
        commands.track(tmp_path / "dense", tmp_path / "tracks.csv", max_step_px=500)
    with pytest.raises(PolarpulseError, match="holds one frame"):
        commands.track(tmp_path / "dense/frame_00000.png", tmp_path / "tracks.csv")
    with pytest.raises(BadParameter):
        commands._positive(float("nan"))


def stack_of(folder, diameters_px):
    for z, diameter in enumerate(diameters_px):
        saved(folder / f"{z}.png", drawn([[60, 60, diameter]]))
    (folder / "z.csv").write_text("file,z_um\n" + "".join(f"{z}.png,{z}\n" for z in range(len(diameters_px))))
    return folder / "z.csv"


def test_a_stack_through_focus_needs_the_side(tmp_path):
    calibration, out = tmp_path / "depth.json", tmp_path / "found.csv"
    commands.calibrate(stack_of(tmp_path, [30, 20, 10, 20, 30]), calibration)
    image = saved(tmp_path / "new.png", drawn([[30, 30, 25], [95, 80, 50]]))
    with pytest.raises(PolarpulseError, match="passes through focus"):
        commands.detect(image, out, calibration)
    for side, z_um in (("below", 0.5), ("above", 3.5)):
        commands.detect(image, out, calibration, side)
        depths = pd.read_csv(out).sort_values("diameter_px")["z_um"].tolist()
        assert depths == pytest.approx([z_um, np.nan], abs=0.05, nan_ok=True)


@pytest.mark.parametrize(("diameters", "message"), [([10, 20], "at 2 depths"), ([20] * 3, "hardly changes")])
def test_a_useless_stack_is_refused(tmp_path, diameters, message):
    with pytest.raises(PolarpulseError, match=message):
        commands.calibrate(stack_of(tmp_path, diameters), tmp_path / "depth.json")


def test_a_calibration_serves_only_what_it_was_made_for(rig, tmp_path):
    good, out, stack = rig / "depth.json", tmp_path / "found.csv", stack_of(tmp_path, [10, 20, 30])
    edited = json.loads(good.read_text())
    edited["sides"]["above"]["diameter_px"].reverse()
    (tmp_path / "edited.json").write_text(json.dumps(edited))
    for options, message in [
        ({"calibration": good}, "same part of the sensor"),
        ({"calibration": good, "binning": 2}, "calibrate again"),
        ({"calibration": good, "side": "below"}, "no images below focus"),
        ({"calibration": tmp_path / "edited.json"}, "rising diameters"),
        ({"side": "below"}, "without --calibration"),
        ({"model": "seawater"}, "pulse"),
    ]:
        with pytest.raises(PolarpulseError, match=message):
            commands.detect(tmp_path / "0.png", out, **options)
    with pytest.raises(PolarpulseError, match=r"ends in \.json"):
        commands.calibrate(stack, stack)
    saved(tmp_path / "1.png", drawn([], size=(64, 64)))
    with pytest.raises(PolarpulseError, match="differ in size"):
        commands.calibrate(stack, tmp_path / "depth.json")
    with pytest.raises(PolarpulseError, match="needs a section"):
        validate(
            DefocusManifest,
            {"name": "x", "origin": "unknown", "method": "hough", "least_score": 0.5, "largest_px": 9},
            "x",
        )


@pytest.mark.parametrize(
    "text", ["file,z_um\na.png,-1.5", '\ufeffStack\r\n"Z_um"; File\r\n\r\n-1,5; a.png\r\n;\r\n']
)
def test_tables_are_read_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "z.csv").write_bytes(text.encode())
    assert [(row["file"], values) for row, values in read_rows(tmp_path / "z.csv", ("z_um",))] == [
        ("a.png", [-1.5])
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "has no truth.csv"),
        (b"\xff", "not UTF-8"),
        (b"a.png,1,2,nan", "line 2 should hold"),
        (b"a.png,1,2,3,5", "line 2 should hold"),
        (b"a.png,1,2,0", "diameter of 0"),
        (b"b.png,1,2,3", "names 'b.png'"),
    ],
)
def test_bad_truth_is_refused(tmp_path, rows, message):
    (tmp_path / "a.png").touch()
    if rows:
        (tmp_path / "truth.csv").write_bytes(b"file,x_px,y_px,diameter_px\n" + rows)
        with pytest.raises(PolarpulseError, match=r"expected a header|not UTF-8"):
            read_rows(tmp_path / "truth.csv", ("z_um",))
    with pytest.raises(PolarpulseError, match=message):
        read_dataset(tmp_path)


def test_measured_particles_are_found_across_their_depths(detector, real_data):
    stack = MeasuredStack(real_data)
    summary = stack.result([detector(pixels) for _, pixels in stack.frames]).summary(1e-9)
    assert summary["recall"] >= 0.95
    assert summary["precision"] >= 0.95


def test_measured_depths_in_frames_left_out_of_the_calibration(detector, real_data):
    errors = np.concatenate(MeasuredStack(real_data).depth_errors_um(detector))
    assert np.isnan(errors).mean() < 0.01
    assert np.sqrt(np.nanmean(errors**2)) < 1.6


def filmed(step_px, frames=6, count=150):
    """Particles in a uniform flow through a frame of 300 px, as `detect` would list them."""
    places = np.random.default_rng(0).uniform(0, 300, (count, 2))
    x, y = np.vstack([(places + np.array([at * step_px, 0])) % 300 for at in range(frames)]).T
    return pa.table(
        {"frame": np.repeat(np.arange(frames), count), "x_px": x, "y_px": y, "diameter_px": 0 * x + 20}
    )


@pytest.mark.parametrize("frames", [2, 6])
def test_particles_that_outrun_the_search_get_no_velocities(frames):
    assert link_tracks(filmed(4, frames), 10, None, None).to_pandas()["vx_px_per_frame"].median() == 4
    with pytest.raises(PolarpulseError, match="can be followed in steps of up to 10 px"):
        link_tracks(filmed(25, frames), 10, None, None)


def test_a_track_that_jumps_to_another_particle_has_no_velocity_there():
    table = filmed(2, count=10).to_pandas()
    table.loc[(table.index % 10 == 0) & (table["frame"] >= 3), "y_px"] += 7
    found = link_tracks(pa.Table.from_pandas(table), 10, None, None).to_pandas()["vy_px_per_frame"]
    assert (found.isna().sum(), found.abs().max()) == (2, 0)


def test_a_particle_nearer_to_focus_than_the_stack_went_has_no_depth():
    branch, circles = DepthCurve(diameter_px=(20, 60), z_um=(0, 100)), np.array([[0, 0, 19.5], [0, 0, 15]])
    assert branch.depths_um(circles, (9, 9)) == pytest.approx([0, np.nan], nan_ok=True)
