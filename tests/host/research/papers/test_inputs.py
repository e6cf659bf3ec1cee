"""From recordings to what each method is fed."""

from dataclasses import replace

import numpy as np
import pytest

from edge.contracts.calibration import Arm, Calibration
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.optics import analyser_row
from host.readers.folder import read_data_folder
from host.research.papers.experiment import WaveformLayout, prepare_experiment, read_waveforms
from host.research.papers.inputs import PolarisationInputs, Segmenter, visible_parameters
from host.research.papers.seawater import average_parts, vote
from tests.host.training import made_up

RIG = made_up.instrument(2)
STREAM = WaveformLayout(RIG, made_up.RATE_HZ, segmented=False, pulse_samples=50, sign=1)


def waveform(centre=45, length=90, background=(7, -3)):
    light = np.exp(-(((np.arange(length) - centre) / 7) ** 2) / 2)[:, None] * [2, 1]
    return (light + background).astype(np.float32)


def experiment_of(folder, write, instrument=RIG, **options):
    made_up.write_data(folder, write, {"round": [40, 30], "flat": 60}, channels=2, **options)
    return prepare_experiment(read_data_folder(folder, instrument))


@pytest.mark.parametrize("write", [made_up.write_stream, made_up.write_windows, made_up.write_csv])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_waveform_is_that_of_its_pulse_in_the_training_split(tmp_path, write, sign):
    experiment = experiment_of(tmp_path, write, gain=sign)
    assert experiment.layout.sign == sign
    for name in ("train", "validation", "test"):
        raw = getattr(experiment, name)
        assert raw.pulses is getattr(experiment.dataset.split, name)
        heights = [experiment.layout.envelope(one).sum(axis=1).max() for one in raw.waveforms]
        # Heights span a factor of 30, so a waveform out of place would show.
        np.testing.assert_allclose(heights, 2 ** raw.pulses.summary[:, 0], rtol=0.2)


def test_waveforms_are_calibrated_and_in_units(tmp_path):
    plain = experiment_of(tmp_path, made_up.write_windows)
    matrix, correction = [analyser_row(0), analyser_row(90)], [[1, 0.5], [0, 2]]
    arm = Arm(
        channels=RIG.channels, dark=(0, 0), matrix=matrix, correction=correction, condition=1, residual=0
    )
    rig = made_up.instrument(2, unit="V", units_per_count=0.1, calibration=Calibration(unit="V", arms=[arm]))
    calibrated = prepare_experiment(read_data_folder(tmp_path, rig))
    a, b = plain.test.waveforms[0].T
    np.testing.assert_allclose(calibrated.test.waveforms[0].T, [0.1 * a + 0.05 * b, 0.2 * b], rtol=1e-5)


def test_a_recording_that_changes_between_readings_is_refused(tmp_path):
    experiment = experiment_of(tmp_path, made_up.write_windows)
    made_up.write_windows(tmp_path / "flat" / "run-1", "flat", 10, channels=2)
    with pytest.raises(PolarpulseError, match=r"run-1.npy: changed while"):
        read_waveforms(experiment.dataset.folder, experiment.test.pulses)


def test_a_neighbour_at_one_end_is_not_taken_for_background():
    crowded = waveform()
    crowded[-12:] += 0.2
    np.testing.assert_allclose(STREAM.envelope(crowded), STREAM.envelope(waveform()), atol=1e-3)


def test_a_window_without_light_still_has_inputs():
    dark = np.full((90, 2), 5, np.float32)
    assert STREAM.envelope(dark).shape == (90, 2)
    assert not Segmenter(STREAM, []).segments([dark]).any()


def test_parts_are_means_of_equal_stretches():
    ramp = np.arange(8, dtype=np.float32)[:, None]
    assert average_parts(ramp, 1).tolist() == [[3.5]]
    assert average_parts(ramp, 4).ravel().tolist() == [0.5, 2.5, 4.5, 6.5]
    assert average_parts(ramp, 100).tolist() == average_parts(ramp, None).tolist() == ramp.tolist()


def test_bright_parts_outvote_dim_ones_of_the_same_particle_only():
    scores = np.array([[0, 1], [1, 0], [0, 1], [0, 1]], np.float32)
    means = vote(scores, np.array([1, 8, 1, -2], np.float32), np.array([3, 1]))
    np.testing.assert_allclose(means, [[0.8, 0.2], [0, 1]])


def test_polarisation_is_the_papers_five_parameters_standardised():
    instrument = load_instrument("seawater")
    analysers = np.array([analyser_row(state) for state in instrument.optics.analysers])
    rows = (np.array([[2, 0.6, -0.8, 0], [10, 0, 0, 9], [0, 0, 0, 0]]) @ analysers.T).astype(np.float32)
    inputs = PolarisationInputs(instrument, rows)
    expected = [[2, 0.3, -0.4, 0, 0.5], [10, 0, 0, 0.9, 0.9], [0] * 5]
    np.testing.assert_allclose(inputs.parameters(rows), expected, atol=1e-5)
    np.testing.assert_allclose(inputs(rows).std(axis=0), 1, atol=1e-4)


def test_linear_analysers_give_no_v():
    names = visible_parameters(load_instrument("aerosol"))
    assert names == ["i", "q", "u", "dop", "i_85", "q_85", "u_85", "dop_85"]


def test_a_streams_segment_is_its_raw_samples_centred_and_less_the_tail():
    segmenter = Segmenter(STREAM, [])
    segments = segmenter.segments([waveform(centre=40), waveform(centre=48, background=(0, 100))])
    np.testing.assert_allclose(segments, [waveform(32, 64, (0, 0))] * 2, atol=1e-3)
    np.testing.assert_allclose(segmenter.peaks(segments), [[2, 1]] * 2, rtol=0.1)


def test_segmented_windows_stay_in_place_and_long_ones_are_averaged():
    windows = [waveform(100, 512), waveform(100, 300)]
    segments = Segmenter(replace(STREAM, segmented=True), windows).segments(windows)
    assert segments.shape == (2, 128, 2)
    assert segments[:, :, 0].argmax(axis=1).tolist() == [25, 25]


def test_empty_segments_have_the_noise_of_tails_and_no_pulse():
    rng = np.random.default_rng(0)
    noisy = [waveform() + rng.normal(0, 0.01, (90, 2)) for _ in range(30)]
    empties = Segmenter(STREAM, noisy).empties(noisy, 20, rng)
    assert empties.shape == (20, 64, 2)
    assert empties.std() == pytest.approx(0.01, rel=0.15)
