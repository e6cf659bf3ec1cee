"""The trigger, the background tracker and the survey, on streams with known pulses."""

import numpy as np
import pytest

from edge.acquire.source import Bridged, Gap
from edge.contracts.particles import Flag
from tests.support.signals import Found, gaussians, noise, rig

WIDTH = 48
# Pulse width in samples and rate of the aerosol and the seawater instrument.
INSTRUMENTS = [(50, 1_000_000), (400, 200_000)]


def spaced(count, width=WIDTH, widths_apart=12, seed=0):
    """Centres of isolated pulses, and the length of a stream that holds them."""
    slots = np.arange(count) + np.random.default_rng(seed).uniform(0.3, 0.7, count)
    return slots * widths_apart * width, count * widths_apart * width


def restless(frames, rate_hz, first=0):
    """Drift of 20 noise sigmas, and hum of 3 from mains that is off its nominal frequency."""
    time_s = (first + np.arange(frames))[:, None] / rate_hz
    hum = np.sin(2 * np.pi * 50.08 * time_s) + 0.2 * np.sin(2 * np.pi * 150.24 * time_s + 1)
    return 1000 + 20 * np.sin(2 * time_s) + 3 * hum


@pytest.mark.parametrize(("width", "rate_hz"), INSTRUMENTS)
def test_finds_each_pulse_once_from_three_sigmas_up_over_three_decades(width, rate_hz):
    rng = np.random.default_rng(1)
    centres, frames = spaced(1200, width)
    heights = 3 * 10 ** rng.uniform(0, 3, len(centres))
    heights[::3] = 3
    pulses = gaussians(frames, centres, heights, width * rng.uniform(0.8, 1.25, len(centres)))
    found = Found(rig(width, 1, rate_hz), pulses + noise(frames) + restless(frames, rate_hz))
    assert np.mean(found.near(centres[::3], width / 2) > 0) >= 0.99
    assert np.mean(found.near(centres, width / 2) > 0) >= 0.99
    assert np.mean(found.near(centres, 3 * width) > 1) < 0.01
    assert len(found) <= len(centres) + 1
    bright = np.searchsorted(found.frames, centres[heights > 100] - width / 2)
    assert found.heights[bright, 0] == pytest.approx(heights[heights > 100], rel=0.05)


@pytest.mark.parametrize(("width", "rate_hz"), INSTRUMENTS)
@pytest.mark.slow
def test_fires_at_most_once_in_a_minute_of_blank(width, rate_hz):
    seconds = (
        noise(rate_hz, seed=second) + restless(rate_hz, rate_hz, second * rate_hz) for second in range(60)
    )
    assert len(Found(rig(width, 1, rate_hz), seconds)) <= 1


def test_hum_hardly_raises_the_threshold():
    plain = Found(rig(400, 1, 200_000), noise(600_000))
    humming = Found(rig(400, 1, 200_000), noise(600_000) + restless(600_000, 200_000))
    assert plain.front_end.noise == pytest.approx(0.1, rel=0.1)
    assert humming.front_end.noise < 1.25 * plain.front_end.noise


@pytest.mark.parametrize("hum_from", [0, 300])
@pytest.mark.parametrize(("sign", "polarity"), [(1, "positive"), (-1, "auto")])
@pytest.mark.parametrize("rate_hz", [24_000, 100_000])
def test_strong_hum_does_not_make_a_busy_stream_pass_for_noise(rate_hz, sign, polarity, hum_from):
    widths = np.arange(1500 * WIDTH)[:, None] / WIDTH
    are_found = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        centres = np.sort(rng.uniform(0, len(widths), 375))
        pulses = gaussians(len(widths), centres, 100 * rng.lognormal(0, 0.5, len(centres)), WIDTH)
        hum = 30 * np.sin(2 * np.pi * (50, 60)[seed % 2] * widths * WIDTH / rate_hz + seed)
        signal = sign * pulses + noise(len(widths), seed=seed) + hum * (widths >= hum_from)
        found = Found(rig(WIDTH, 1, rate_hz, polarity=polarity), signal)
        apart = np.diff(centres, prepend=0, append=len(widths))
        isolated = centres[(np.minimum(apart[1:], apart[:-1]) > WIDTH) & (centres > 2 * hum_from * WIDTH)]
        are_found.extend(found.near(isolated, WIDTH / 2) == 1)
    assert np.mean(are_found) >= 0.97


@pytest.mark.parametrize("ripple_hz", [100, 120, 285])
@pytest.mark.parametrize("height", [10, 100])
def test_one_sided_ripple_is_not_taken_for_a_busy_stream(ripple_hz, height):
    for seed in range(4):
        cycles = ripple_hz * np.arange(200_000)[:, None] / 100_000 + seed / 7
        for ripple in np.abs(np.sin(np.pi * cycles)), cycles % 1:
            assert not len(Found(rig(), height * ripple + noise(len(cycles), seed=seed)))


def test_a_stream_that_opens_on_a_slope_of_hum_has_no_pulse_there():
    for seed in range(40):
        hum = 300 * np.sin(2 * np.pi * 50 * np.arange(24_000)[:, None] / 24_000 + seed)
        assert not len(Found(rig(rate_hz=24_000, polarity="positive"), noise(24_000, seed=seed) + hum))


@pytest.mark.parametrize("mains_hz", [50, 60])
def test_hum_that_was_learnt_wrongly_does_not_go_on_passing_for_pulses(mains_hz):
    rate_hz, width = 24_000, 48
    time_s = np.arange(3 * rate_hz)[:, None] / rate_hz
    late = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        centres = rng.uniform(0, len(time_s), 150)
        jump, step = (time_s > 1) * rng.uniform(0, 2 * np.pi), (time_s > 1) * rng.uniform(-3, 3)
        hum = rng.uniform(1, 10) * (np.sin(2 * np.pi * mains_hz * time_s + jump + seed) + step)
        signal = gaussians(len(time_s), centres, 300, width) + noise(len(time_s), seed=seed) + hum
        frames = Found(rig(width, 1, rate_hz, polarity="positive"), signal).frames
        late += np.sum(np.abs(frames[frames > 2 * rate_hz, None] - centres).min(axis=1) > width)
    assert late == 0


@pytest.mark.parametrize("height", [30, 500])
def test_pulses_that_really_keep_time_with_the_mains_are_all_found(height):
    centres = 240 + 480 * np.arange(1000)
    signal = gaussians(480_000, centres, height, 48) + noise(480_000) + restless(480_000, 24_000)
    found = Found(rig(48, 1, 24_000, polarity="positive"), signal)
    assert len(found) == found.near(centres, 24).sum() == len(centres)


@pytest.mark.parametrize("polarity", ["negative", "auto"])
def test_negative_pulses_have_positive_heights(polarity):
    centres, frames = spaced(50)
    found = Found(rig(polarity=polarity), noise(frames) - gaussians(frames, centres, 200, WIDTH))
    assert found.frames == pytest.approx(centres + 0.5, abs=1)
    assert found.heights == pytest.approx(200, rel=0.03)


def test_pulses_of_the_wrong_polarity_are_not_counted():
    centres, frames = spaced(50)
    assert not Found(rig(polarity="positive"), noise(frames) - gaussians(frames, centres, 200, WIDTH))


def test_one_early_glitch_does_not_fix_the_polarity():
    centres, frames = spaced(100)
    heights = np.r_[-500, np.zeros(20), np.full(79, 100)]
    found = Found(rig(), noise(frames) + gaussians(frames, centres, heights, WIDTH))
    assert (found.near(centres[25:], WIDTH) == 1).all()


def test_an_undershoot_is_neither_a_pulse_nor_noise():
    centres, frames = spaced(200)
    pulses = gaussians(frames, centres, 500, WIDTH) - gaussians(frames, centres + WIDTH, 8, 2 * WIDTH)
    found = Found(rig(), noise(frames) + pulses)
    assert len(found) == 200
    assert found.front_end.noise < 0.4


def test_only_the_trigger_channels_fire():
    centres, frames = spaced(20)
    signal = noise(frames, 6)
    signal[:, [5]] += gaussians(frames, centres[::2], 100, WIDTH)
    signal[:, [0]] += gaussians(frames, centres[1::2], 100, WIDTH)
    found = Found(rig(WIDTH, 6, on=["c5"]), signal)
    assert found.frames == pytest.approx(centres[::2], abs=2)


@pytest.mark.parametrize("variety", [0, 0.8])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_stream_without_a_quiet_moment_is_taken_apart(sign, variety):
    centres = (np.arange(3000) + 0.5) * 50
    heights = 300 * np.random.default_rng(0).lognormal(0, variety, len(centres))
    found = Found(rig(50), 500 + noise(150_000) + sign * gaussians(150_000, centres, heights, 50))
    assert np.mean(found.near(centres, 10) == 1) >= 0.99
    assert len(found) <= len(centres) + 1


@pytest.mark.parametrize(("apart", "ratio"), [(0.7, 1), (0.7, 3), (0.8, 10), (1, 100)])
def test_overlapping_particles_are_split(apart, ratio):
    centres, frames = spaced(50)
    seconds = centres + apart * WIDTH
    pulses = gaussians(frames, centres, 5000, WIDTH) + gaussians(frames, seconds, 5000 / ratio, WIDTH)
    found = Found(rig(), pulses + noise(frames))
    assert found.frames == pytest.approx(np.sort(np.r_[centres, seconds]), abs=0.15 * WIDTH)


@pytest.mark.parametrize("apart", [0.3, 0.4, 0.5, 0.6])
def test_particles_too_close_to_split_are_flagged(apart):
    centres, frames = spaced(300)
    doubled = centres[::10]
    pulses = gaussians(frames, centres, 500, WIDTH) + gaussians(frames, doubled + apart * WIDTH, 300, WIDTH)
    found = Found(rig(), pulses + noise(frames))
    flagged = found.flags[np.searchsorted(found.frames, centres - WIDTH)] == Flag.COINCIDENT
    assert flagged[::10].all()
    assert flagged.sum() <= len(doubled) + 2


@pytest.mark.parametrize("period", [0.2, 0.35, 0.5])
def test_a_bumpy_pulse_counts_once(period):
    centres, frames = spaced(300)
    heights = 10 ** np.random.default_rng(0).uniform(1, 4, len(centres))
    tumbling = 1 + 0.9 * np.sin(2 * np.pi * np.arange(frames) / (period * WIDTH))[:, None]
    found = Found(rig(), gaussians(frames, centres, heights, WIDTH) * tumbling + noise(frames))
    assert (found.near(centres, 3 * WIDTH) == 1).all()


def test_pulses_from_a_third_to_four_times_the_typical_width_count_once():
    centres, frames = spaced(200, widths_apart=24)
    widths = WIDTH * np.geomspace(1 / 3, 4, 200)[np.random.default_rng(0).permutation(200)]
    found = Found(rig(), gaussians(frames, centres, 50, widths) + noise(frames))
    assert len(found) == 200
    assert found.width_s * 100_000 == pytest.approx(widths * np.sqrt(2 * np.pi) / 6, rel=0.15)
    assert np.mean(found.flags != 0) < 0.05


def disturbed(kind, frames):
    time = np.arange(frames)[:, None] - frames // 4
    after = time > 0
    return {
        "small step up": 4 * after,
        "step up": 3000 * after,
        "step down": -3000 * after,
        "step to more noise": after * (500 + noise(frames, sigma=6, seed=5)),
        "more noise": after * noise(frames, sigma=8, seed=5),
        "hum starts": after * 15 * np.sin(2 * np.pi * 60 * time / 24_000),
        "bubble": gaussians(frames, frames // 4, 20_000, 40 * WIDTH) * (1 + 0.1 * np.sin(time / 40)),
        "clipped bubble": np.minimum(gaussians(frames, frames // 4, 1e6, 60 * WIDTH), 30_000),
    }[kind]


@pytest.mark.parametrize("polarity", ["positive", "auto"])
@pytest.mark.parametrize(
    "kind",
    [
        "small step up",
        "step up",
        "step down",
        "step to more noise",
        "more noise",
        "hum starts",
        "bubble",
        "clipped bubble",
    ],
)
def test_no_disturbance_latches_the_trigger(kind, polarity):
    centres, frames = spaced(200)
    signal = gaussians(frames, centres, 100, WIDTH) + noise(frames) + disturbed(kind, frames)
    found = Found(rig(rate_hz=24_000, polarity=polarity), signal)
    later = centres[centres > frames // 4 + 200 * WIDTH]
    assert (found.near(later, WIDTH / 2) == 1).all()
    assert np.sum(found.frames > later[0] - WIDTH) == len(later)
    # Until it has been measured, louder noise cannot be told from dim pulses.
    assert np.sum(found.flags == 0) <= len(centres) + (20 if kind == "more noise" else 6)


@pytest.mark.parametrize("kind", ["bubble", "swell", "settling", "burst"])
@pytest.mark.parametrize("widths_apart", [3, 5])
def test_a_busy_stream_does_not_hold_up_a_threshold_that_was_raised(kind, widths_apart):
    centres, frames = spaced(3000 // widths_apart, widths_apart=widths_apart)
    widths = np.arange(frames)[:, None] / WIDTH
    disturbance = {
        "bubble": gaussians(frames, 400 * WIDTH, 2000, 120 * WIDTH),
        "swell": 2000 * (1 - np.exp(-np.maximum(widths - 300, 0) / 30)),
        "settling": 2000 * np.exp(-widths / 30),
        "burst": noise(frames, sigma=300, seed=3) * (np.abs(widths - 350) < 50),
    }[kind]
    found = Found(rig(), gaussians(frames, centres, 50, WIDTH) + noise(frames) + disturbance)
    assert (found.near(centres[centres > 800 * WIDTH], WIDTH / 2) == 1).all()


def test_smooth_noise_is_accepted_without_losing_pulses():
    centres, frames = spaced(400)
    smooth = np.convolve(noise(frames)[:, 0], np.hanning(24) / 3, "same")[:, None]
    found = Found(rig(), gaussians(frames, centres, 50, WIDTH) + smooth)
    assert (len(found), (found.near(centres, WIDTH / 2) == 1).all()) == (400, True)


@pytest.mark.parametrize("cycles_per_width", [0.25, 0.3, 0.4, 0.5, 0.6, 0.8])
def test_interference_is_not_taken_for_a_crowd(cycles_per_width):
    centres, frames = spaced(100)
    sine = 10 * np.sin(2 * np.pi * cycles_per_width * np.arange(frames)[:, None] / WIDTH)
    found = Found(rig(), gaussians(frames, centres, 150, WIDTH) + noise(frames) + sine)
    assert found.frames == pytest.approx(centres, abs=WIDTH / 4)


@pytest.mark.parametrize("widths", [20, 70, 150, 400])
def test_digital_silence_at_the_start_teaches_nothing(widths):
    centres, frames = spaced(40)
    signal = 500 + gaussians(frames, centres, 50, WIDTH) + noise(frames)
    found = Found(rig(polarity="positive"), np.zeros((widths * WIDTH, 1)), signal)
    whole = found.frames[found.flags & (Flag.TOO_LONG | Flag.GAP) == 0] - widths * WIDTH
    assert whole[-38:] == pytest.approx(centres[-38:], abs=3)
    assert len(whole) <= 40


def test_one_huge_sample_deafens_the_trigger_only_briefly():
    centres, frames = spaced(100)
    signal = gaussians(frames, centres, 50, WIDTH) + noise(frames)
    signal[5 * 12 * WIDTH] = 1e9
    assert (Found(rig(), signal).near(centres[20:], WIDTH / 2) == 1).all()


def test_a_minority_of_long_particles_is_wide_but_not_coincident():
    centres, frames = spaced(400)
    is_long = np.arange(400) % 7 == 3
    found = Found(rig(), gaussians(frames, centres, 100, WIDTH * (1 + is_long)) + noise(frames))
    assert np.mean(found.flags[is_long] == Flag.WIDE) > 0.9


def test_a_bubble_is_flagged_and_its_time_counted_as_blind():
    found = Found(rig(polarity="positive"), noise(40_000) + disturbed("bubble", 40_000))
    assert found.flags[0] & Flag.TOO_LONG
    assert not np.any(found.flags == 0)
    assert 10 * WIDTH < found.front_end.frames_blind < 100 * WIDTH


def test_a_pulse_on_a_long_tail_is_found():
    time = np.arange(20_000)[:, None] - 10_000
    tail = np.where(time > 0, 40 * np.exp(-np.abs(time) / (8 * WIDTH)), 0)
    centres = [10_000, 10_000 + 10 * WIDTH]
    found = Found(rig(), gaussians(20_000, centres, 5000, WIDTH) + tail + noise(20_000))
    assert found.frames[found.heights[:, 0] > 100] == pytest.approx(centres, abs=3)
    assert not found.flags[0]


def test_a_signal_quieter_than_its_resolution_fires_only_on_pulses():
    centres, frames = spaced(40)
    signal = np.rint(
        np.linspace(0, 3, frames)[:, None] + noise(frames, sigma=0.05) + gaussians(frames, centres, 20, WIDTH)
    )
    assert len(Found(rig(), signal.astype(np.int16))) == 40
    assert len(Found(rig(), signal / 1024 + 0.25)) == 40


@pytest.mark.parametrize("level", [0, 1000])
def test_a_signal_without_noise(level):
    centres, frames = spaced(40)
    assert not Found(rig(), np.full((frames, 1), float(level)))
    found = Found(rig(), level + gaussians(frames, centres, np.geomspace(1, 100, 40), WIDTH))
    assert found.frames == pytest.approx(centres + 0.5, abs=1)


def test_saturation_is_flagged_on_any_channel():
    centres, frames = spaced(4)
    signal = noise(frames, 5) + gaussians(frames, centres, 100, WIDTH)
    signal[:, [4]] += gaussians(frames, centres[1], 5000, WIDTH)
    signal[:, [0]] -= gaussians(frames, centres[3], 300, WIDTH)
    found = Found(rig(WIDTH, 5, clip_counts=(-100, 2047), polarity="positive"), signal.clip(-100, 2047))
    assert list(found.flags & Flag.SATURATED) == [0, 1, 0, 1]


def test_a_gap_keeps_time_and_flags_the_pulse_that_it_cuts_once():
    centres, frames = spaced(30)
    signal = noise(frames) + gaussians(frames, centres, 300, WIDTH)
    cut = int(centres[20])
    found = Found(rig(), signal[: cut - 2], Gap(5), signal[cut + 3 :])
    assert found.frames == pytest.approx(centres, abs=WIDTH / 4)
    assert list(np.flatnonzero(found.flags & Flag.GAP)) == [20]
    assert (found.front_end.frames_read, found.front_end.frames_lost) == (frames - 5, 5)


@pytest.mark.parametrize("gap", [10, 200])
def test_counts_over_live_time_are_unbiased_by_gaps(gap):
    centres, frames = spaced(4000, widths_apart=6)
    signal = noise(frames) + gaussians(frames, centres, 100, WIDTH)
    items = [
        item for start in range(0, frames, 317 + gap) for item in (signal[start : start + 317], Gap(gap))
    ]
    found = Found(rig(), *items)
    live_frames = found.front_end.frames_read - found.front_end.frames_blind
    assert len(found) / live_frames == pytest.approx(len(centres) / frames, rel=0.03)


@pytest.mark.parametrize("start", range(0, 4000, 500))
def test_gaps_at_start_up_do_not_let_hum_pass_for_pulses(start):
    signal = (noise(200_000) + restless(200_000, 200_000))[start:]
    assert not Found(
        rig(400, 1, 200_000), signal[:3600], Gap(100), signal[3700:12_600], Gap(100), signal[12_700:]
    )


def test_an_opening_of_mere_scraps_is_blind_and_the_rest_is_searched():
    centres, frames = spaced(20)
    scraps = [item for _ in range(10) for item in (noise(10), Gap(9 * WIDTH))]
    found = Found(rig(), *scraps, noise(frames) + gaussians(frames, centres, 100, WIDTH))
    assert len(found) == 20
    assert found.front_end.frames_blind >= 100


def test_the_background_is_measured_anew_after_a_long_gap():
    centres, frames = spaced(20)
    signal = noise(frames) + gaussians(frames, centres, 100, WIDTH)
    found = Found(rig(), signal, Gap(10**6), 3 * signal + 700)
    assert found.heights[:, 0] == pytest.approx([100] * 20 + [300] * 20, rel=0.04)


def test_interpolated_samples_are_flagged():
    centres, frames = spaced(12)
    signal = noise(frames) + gaussians(frames, centres, 100, WIDTH)
    cut = int(centres[3])
    found = Found(rig(), signal[:cut], Bridged(2), signal[cut:])
    assert list(np.flatnonzero(found.flags & Flag.BRIDGED)) == [3]


def test_a_recording_too_short_to_judge_is_blind():
    found = Found(rig(), noise(WIDTH))
    assert (len(found), found.front_end.frames_blind) == (0, WIDTH)


def test_in_a_crowd_a_weak_channel_is_not_swamped_by_its_neighbours_tails():
    centres = (np.arange(2000) + 0.5) * 50
    is_dark = np.random.default_rng(0).random(len(centres)) < 0.4
    light = np.hstack(
        [gaussians(100_000, centres, heights, 50) for heights in (2000, np.where(is_dark, 100, 3000))]
    )
    found = Found(rig(50, 2, on=["c0"]), light + noise(100_000, 2))
    assert np.median(found.heights[is_dark, 1]) == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize("width", [4.4, 50, 400])
@pytest.mark.parametrize("per_sample", [0.002, 0.02, 0.1, 0.5, 3])
def test_counting_noise_is_no_particle_and_a_burst_of_counts_is(width, per_sample):
    rng, (centres, frames) = np.random.default_rng(0), spaced(100, width, widths_apart=40)
    instrument, frames = rig(width, polarity="positive"), int(frames)
    assert not Found(instrument, rng.poisson(per_sample, (frames, 1)).astype(np.int16))
    counts = 25 + 10 * np.sqrt(per_sample * width)
    light = per_sample + gaussians(frames, centres, counts / (0.418 * width), width)
    found = Found(instrument, rng.poisson(light).astype(np.int16))
    assert (97 <= len(found) <= 100, found.front_end.frames_blind < frames / 100) == (True, True)


def test_a_photon_counter_that_falls_silent_is_dead():
    counts = np.random.default_rng(0).poisson(0.05, (300_000, 1)).astype(np.int16)
    counts[100_000:200_000] = 0
    assert Found(rig(), counts).front_end.totals().flat == pytest.approx(100_000, rel=0.01)


def test_an_absolute_threshold_leaves_out_lower_pulses_without_taking_them_for_noise():
    centres, frames = spaced(200)
    signal = noise(frames) + gaussians(frames, centres, np.tile([20, 100], 100), WIDTH)
    found = Found(rig(threshold=50), signal)
    assert found.frames == pytest.approx(centres[1::2], abs=2)
    assert found.front_end.noise == Found(rig(), signal).front_end.noise


@pytest.mark.parametrize("bad_frames", [1, 3000])
@pytest.mark.parametrize(
    ("kind", "bad", "scale"), [("i4", -(1 << 23), 1), ("i4", 2**31 - 1, 1), ("f4", 1e9, 1e-3)]
)
def test_a_bad_start_costs_no_precision(kind, bad, scale, bad_frames):
    centres, frames = spaced(100)
    clean = (scale * np.rint(noise(frames, sigma=3) + gaussians(frames, centres, 50, WIDTH))).astype(kind)
    spoilt = clean.copy()
    spoilt[:bad_frames] = bad
    found, expected = (Found(rig(polarity="positive"), each) for each in (spoilt, clean))
    assert found.heights[-70:] == pytest.approx(expected.heights[-70:], abs=3 * scale)
    pieces = Found(rig(polarity="positive"), iter(np.array_split(spoilt, 77)))
    assert np.array_equal(pieces.heights, found.heights)


@pytest.mark.parametrize("level", [None, 0, 30_000])
@pytest.mark.parametrize("widths", [12, 300])
def test_a_flat_stretch_is_blind_and_leaves_no_trace(level, widths):
    centres, frames = spaced(200)
    signal = np.rint(1000 + noise(frames, sigma=3) + gaussians(frames, centres, 50, WIDTH))
    start, end = frames // 2, frames // 2 + widths * WIDTH
    signal[start:end] = signal[start] if level is None else level
    found = Found(rig(polarity="positive", clip_counts=(-30_000, 30_000)), signal)
    assert found.frames[found.flags == 0] == pytest.approx(
        centres[(centres < start) | (centres > end)], abs=3
    )
    totals = found.front_end.totals()
    assert totals.blind == pytest.approx(end - start, abs=2 * WIDTH)
    assert bool(totals.railed) == (level == 30_000)


@pytest.mark.parametrize("period", [2, 4, 7, 512, 4099, 50_000])
def test_a_stuck_buffer_is_blind_and_its_pulses_are_flagged(period):
    centres, frames = spaced(600)
    signal = np.rint(noise(frames, sigma=3) + gaussians(frames, centres, 50, WIDTH)).astype(np.int16)
    signal[100_000:250_000] = np.resize(signal[100_000 - period : 100_000], (150_000, 1))
    found = Found(rig(polarity="positive"), signal)
    assert found.front_end.totals().stuck == pytest.approx(133_000, abs=18_000)
    is_repeated = found.flags & Flag.REPEATED > 0
    assert is_repeated[(found.frames > 135_000) & (found.frames < 250_000)].all()
    assert not is_repeated[(found.frames < 100_000) | (found.frames > 252_000)].any()


def test_a_raised_threshold_is_blind_time():
    centres, frames = spaced(1000, widths_apart=3)
    burst = noise(frames, sigma=300, seed=3) * (np.abs(np.arange(frames)[:, None] / WIDTH - 1000) < 50)
    found = Found(rig(), gaussians(frames, centres, 50, WIDTH) + noise(frames) + burst)
    missed, totals = np.sum(found.near(centres, WIDTH / 2) == 0), found.front_end.totals()
    assert missed > 30
    assert totals.blind / (3 * WIDTH) == pytest.approx(missed + totals.pulses_while_blind, abs=2)


def test_spikes_and_flashes_to_the_rail_are_glitches():
    centres, frames = spaced(90)
    signal = noise(frames) + gaussians(frames, centres[::3], np.geomspace(5, 1e5, 30), WIDTH / 3)
    signal[centres[1::3].astype(int)] += np.geomspace(60, 1e4, 30)[:, None]
    for start in centres[2::3].astype(int):
        signal[start : start + 2 * WIDTH] = 2e4
    found = Found(rig(polarity="positive"), signal.clip(max=2e4))
    assert (found.flags & Flag.GLITCH > 0).tolist() == [False, True, True] * 30
