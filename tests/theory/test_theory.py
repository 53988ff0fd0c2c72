"""TiF's closed forms agree with SciPy, with brute-force computation and with reference values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import norm

from difnb.theory import SCHEDULES, WEIGHTINGS, band, compute_delta_star, compute_timestep_weights, err, tif_weights

SD_SCHEDULE = SCHEDULES["sd"]
DDPM_SCHEDULE = SCHEDULES["ddpm"]
TIMESTEPS = [100, 200, 300, 400, 500, 700, 999]


def test_sd_schedule_equals_model_schedule(model):
    np.testing.assert_allclose(SD_SCHEDULE, model.alpha_bar, rtol=1e-4)


def test_err_equals_gaussian_tail_probability():
    distance, alpha_bar = np.meshgrid([0, 0.01, 1, 5, 40], SD_SCHEDULE[::37])
    expected = norm.sf(alpha_bar**0.5 * distance / 2, scale=(1 - alpha_bar) ** 0.5)
    np.testing.assert_allclose(err(distance, alpha_bar), expected, rtol=1e-9, atol=1e-300)


def test_exact_weights_equal_reference_values():
    expected = [2939, 21.33, 7.843, 3.791, 2.020, 1.116, 0.3418, 0.0499]
    np.testing.assert_allclose(tif_weights(SD_SCHEDULE, 10)[[0, *TIMESTEPS]], expected, rtol=1e-3)


@pytest.mark.parametrize("delta", [0, 1e-3, 10, 80, 83, 1e4, 1e9])
def test_exact_weights_are_positive_and_decreasing(delta):
    weights = tif_weights(SD_SCHEDULE, delta)
    assert (weights > 0).all()
    assert (np.diff(weights) < 0).all()


@pytest.mark.parametrize("delta", [1e-3, 10, 80, 83, 1e4])
def test_first_exact_weight_equals_log_space_quadrature(delta):
    weight = tif_weights(SD_SCHEDULE, delta)[0]
    scale = (SD_SCHEDULE[0] / (1 - SD_SCHEDULE[0])) ** 0.5 / 2

    def compute_tail_ratio(offset):
        return np.exp(norm.logsf(scale * (delta + offset)) - norm.logsf(scale * delta))

    assert 1 / weight == pytest.approx(quad(compute_tail_ratio, 0, 40 / weight)[0], rel=1e-5)


@pytest.mark.parametrize(
    "delta, expected",
    [
        (2, [0.9966, 0.7897, 0.5128, 0.3173, 0.1873, 0.0527, 0.0042]),
        (5, [1, 0.9399, 0.6663, 0.3988, 0.2203, 0.0556, 0.0043]),
        (10, [0, 0.9939, 0.838, 0.5284, 0.2783, 0.0607, 0.0043]),
        (20, [0, 0, 1, 0.7264, 0.3944, 0.0715, 0.0043]),
    ],
)
def test_released_weights_equal_reference_values(delta, expected):
    tolerances = np.where(np.equal(expected, 1), 2e-3, 1e-4)  # a reference value of 1 is approximate
    np.testing.assert_array_less(abs(tif_weights(DDPM_SCHEDULE, delta, "released")[TIMESTEPS] - expected), tolerances)


@pytest.mark.parametrize("delta, expected_timestep", [(2, 33), (5, 88), (10, 170), (20, 293)])
def test_released_weights_underflow_before_reference_timestep(delta, expected_timestep):
    first_nonzero_timestep = np.flatnonzero(tif_weights(DDPM_SCHEDULE, delta, "released"))[0]
    assert first_nonzero_timestep == pytest.approx(expected_timestep, abs=1)


@pytest.mark.parametrize("weights", [*WEIGHTINGS.builtins, pytest.param(band(3, 9, 50), id="band")])
def test_weights_are_normalized_and_bounded_at_zero_terminal_snr(weights):
    alpha_bar = np.cos(np.linspace(0.01, np.pi / 2, 50)) ** 2
    values = compute_timestep_weights(weights, alpha_bar, delta=3)
    assert values.mean() == pytest.approx(1)
    assert values.min() >= 0
    assert values.max() < 25


@pytest.mark.parametrize(
    "weights, message",
    [
        ([1, 1], r"got shape \(2,\)"),
        (lambda alpha_bar, delta: 1.0, r"got shape \(\)"),
        ([1, -1, 1], "got values from -1.0 to 1.0"),
        ([0, 0, 0], "got values from 0.0 to 0.0"),
        ([1, np.inf, 1], "got values from 1.0 to inf"),
        ([1, np.nan, 1], "got values from nan"),
    ],
)
def test_invalid_weights_raise_error_with_actual_value(weights, message):
    with pytest.raises(ValueError, match=message):
        compute_timestep_weights(weights, [0.9, 0.5, 0.1], delta=1)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(2, 150), st.integers(2, 9), st.sampled_from([1e-3, 1, 30]), st.booleans(), st.booleans())
def test_delta_star_equals_brute_force_percentile(image_count, class_count, scale, has_ties, is_imbalanced):
    rng = np.random.default_rng(image_count)
    shape = (image_count, 4, 2, 2)
    latents = scale * (rng.integers(6, size=shape) if has_ties else rng.normal(size=shape))
    labels = (np.arange(image_count) == 0) if is_imbalanced else np.arange(image_count) % class_count
    is_same_class = (labels[:, None] == labels)[..., None, None]
    squared_distances = np.where(is_same_class, 100, ((latents[:, None] - latents) ** 2).sum(2))
    expected = np.percentile(squared_distances, 0.1, axis=(0, 1)).sum() ** 0.5
    assert compute_delta_star(latents, labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    "value, labels, message",
    [(0, [0, 0], "two classes, got 1"), (0, [0, 1, 1], "3 labels and 2 latents"), (np.nan, [0, 1], "finite latents")],
)
def test_delta_star_rejects_invalid_input(value, labels, message):
    with pytest.raises(ValueError, match=message):
        compute_delta_star(np.full((2, 4, 1, 1), value), labels)
