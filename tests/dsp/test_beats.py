import mir_eval
import numpy as np
import pytest

from mert_plugin.dsp.music import find_downbeats, meters_of, tempo_bpm, track_beats


def curve(times, seconds, rate_hz, heights=1.0):
    steps = np.arange(round(seconds * rate_hz)) / rate_hz
    return (heights * np.exp(-0.5 * ((steps[:, None] - times) / 0.03) ** 2)).max(axis=1)


def tracked(probabilities, rate_hz):
    return track_beats(probabilities, rate_hz) / rate_hz


@pytest.mark.parametrize("rate_hz", [25, 50, 75])
@pytest.mark.parametrize("bpm", [41, 48, 73, 121, 177, 220])
def test_beats_are_placed_between_steps(rate_hz, bpm):
    true = np.arange(0.313, 19.9, 60 / bpm)
    errors = np.abs(tracked(curve(true, 20, rate_hz), rate_hz) - true)
    assert errors.mean() < 0.003  # the nearest step would be off by 0.01 at 25 Hz
    assert errors.max() < 0.015


def test_the_tempo_may_drift():
    true = 0.2 + np.cumsum(60 / np.linspace(80, 140, 100))
    assert tracked(curve(true, true[-1] + 0.2, 50), 50) == pytest.approx(true, abs=0.01)


def test_the_tempo_may_jump():
    true = np.concatenate([np.arange(0.2, 20, 0.7), np.arange(20.2, 39.9, 0.43)])
    assert mir_eval.beat.f_measure(true, tracked(curve(true, 40, 50), 50)) > 0.97


def test_a_missing_beat_is_filled_in_and_a_stray_peak_is_left_out():
    true = np.arange(0.3, 19.9, 0.5)
    peaks = np.append(np.delete(true, [7, 20]), [5.52, 14.05])
    assert tracked(curve(peaks, 20, 50), 50) == pytest.approx(true, abs=0.03)


def test_weak_off_beats_do_not_double_the_tempo():
    eighths = np.arange(0.3, 19.9, 0.3)
    heights = np.resize([0.9, 0.2], len(eighths))
    assert tracked(curve(eighths, 20, 50, heights), 50) == pytest.approx(eighths[::2], abs=0.01)


@pytest.mark.parametrize("quiet", [(0, 8), (12, 30), (0, 25)])
def test_a_silent_start_or_end_has_no_beats(quiet):
    true = np.array([time for time in np.arange(0.3, 29.9, 0.5) if not quiet[0] < time < quiet[1]])
    assert tracked(curve(true, 30, 50) + 1e-3, 50) == pytest.approx(true, abs=0.01)


def test_a_long_pause_has_no_beats():
    true = np.concatenate([np.arange(0.3, 15, 0.5), np.arange(35.3, 49.9, 0.5)])
    found = tracked(curve(true, 50, 50), 50)
    assert not ((found > 18) & (found < 32)).any()


@pytest.mark.parametrize("probabilities", [[], [1.0], np.zeros(500), np.full(500, 0.4)])
def test_a_curve_without_peaks_has_no_beats(probabilities):
    assert len(track_beats(np.array(probabilities), 50)) == 0


@pytest.mark.parametrize("meter", [2, 3, 4])
def test_bars_keep_their_length_through_mistakes(meter):
    true = np.arange(40) % meter == 1
    probabilities = np.where(true, 0.8, 0.1)
    probabilities[[1 + 3 * meter, 2 + 6 * meter]] = 0.2, 0.7
    assert find_downbeats(probabilities).tolist() == true.tolist()


def test_the_meter_may_change():
    true = np.concatenate([np.arange(24) % 4 == 0, np.arange(24) % 3 == 0])
    assert find_downbeats(np.where(true, 0.9, 0.05)).tolist() == true.tolist()


def test_the_tempo_ignores_a_pause():
    assert tempo_bpm(np.array([0, 0.5, 1, 1.5, 9, 9.5, 10])) == pytest.approx(120)


def test_one_beat_has_no_tempo():
    assert tempo_bpm(np.array([1.0])) is None


@pytest.mark.parametrize("bpm", [100, 125, 160])
def test_sharp_peaks_that_jitter_keep_their_tempo(bpm):
    """A fine-tuned head marks a beat at one step, which its loss allows to be a step off."""
    true, probabilities = np.arange(0.3, 29.8, 60 / bpm), np.zeros(1500)
    probabilities[np.rint(50 * true).astype(int) + np.random.default_rng(0).integers(-1, 2, len(true))] = 0.9
    assert tracked(probabilities, 50) == pytest.approx(true, abs=0.035)


def test_bars_have_the_lengths_of_the_annotations():
    beats = np.arange(300) / 2
    with_a_slip = np.delete(beats[::5], 7) + 0.004
    assert (meters := meters_of([(beats, with_a_slip), (beats[:22], beats[:22:7])])) == [5, 7]
    true = np.arange(40) % 5 == 2
    assert find_downbeats(np.where(true, 0.55, 0.4), meters).tolist() == true.tolist()
