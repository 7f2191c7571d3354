"""Order, normalisation and augmentation."""

import jax
import numpy as np
import pytest

from resnets.data.augmentation import Augmentation
from resnets.data.order import get_example_indices
from resnets.data.preprocessing import fit_normalizer

KEY = jax.random.key(0)
PIXELS = np.random.default_rng(0).integers(256, size=(300, 4, 4, 3), dtype=np.uint8)
PIXELS //= np.uint8([1, 2, 4])


def test_the_stream_is_a_sequence_of_permutations_from_any_start():
    epochs = get_example_indices(0, 50, 0, 150).reshape(3, 50)
    assert (np.sort(epochs) == np.arange(50)).all()
    assert (epochs[0] != epochs[1]).any()
    assert (get_example_indices(1, 50, 0, 50) != epochs[0]).any()
    np.testing.assert_array_equal(get_example_indices(0, 50, 47, 103), epochs.ravel()[47:103])


def test_channel_and_pixel_normalisation():
    expected = (PIXELS - PIXELS.mean((0, 1, 2))) / PIXELS.std((0, 1, 2))
    np.testing.assert_allclose(fit_normalizer("channel", PIXELS)(PIXELS), expected, atol=1e-5)
    centered = PIXELS - PIXELS.mean(0)
    actual = fit_normalizer("pixel_mean", PIXELS)(PIXELS)
    np.testing.assert_allclose(actual, centered / centered.std(), atol=1e-5)


def test_gcn_and_zca_follow_pylearn2():
    rows = PIXELS.reshape(300, -1) - PIXELS.reshape(300, -1).mean(1, keepdims=True)
    rows *= 55 / np.linalg.norm(rows, axis=1, keepdims=True)
    mean = rows[:200].mean(0)
    u, s, _ = np.linalg.svd(np.cov(rows[:200].T, bias=True) + 0.1 * np.eye(48))
    normalizer = fit_normalizer("gcn_zca", PIXELS[:200])
    expected = (rows[200:] - mean) @ u @ np.diag(s**-0.5) @ u.T
    np.testing.assert_allclose(normalizer(PIXELS[200:]).reshape(100, -1), expected, atol=1e-4)
    assert np.isfinite(normalizer(np.full((1, 4, 4, 3), 7))).all()


def test_crops_and_flips_are_exactly_the_possible_outputs():
    image = np.arange(1.0, 17).reshape(4, 4)
    expected = {
        tuple(np.pad(view, 1)[row : row + 4, column : column + 4].ravel())
        for view in (image, image[:, ::-1])
        for row, column in np.ndindex(3, 3)
    }
    outputs = Augmentation(flip=True, pad=1).transform_for_training(
        KEY, np.tile(image[..., None], (400, 1, 1, 1))
    )
    assert set(map(tuple, np.reshape(outputs, (400, -1)).tolist())) == expected


def test_cutout_zeroes_one_square_that_may_cross_the_edge():
    images = Augmentation(cutout=4).transform_for_training(KEY, np.ones((200, 8, 8, 1)))
    is_zero = np.array(images)[..., 0] == 0
    heights, widths = is_zero.any(2).sum(1), is_zero.any(1).sum(1)
    assert (is_zero.sum((1, 2)) == heights * widths).all()
    assert set(heights) == set(widths) == {2, 3, 4}


def test_the_canvas_centres_for_testing_and_distorts_for_training():
    augmentation, images = (
        Augmentation(canvas=126, distort=True),
        np.ones((64, 32, 32, 1), np.float32),
    )
    centred = np.array(augmentation.transform_for_testing(images))
    assert centred.shape == (64, 126, 126, 1)
    assert centred[0, 47:79, 47:79].sum() == centred[0].sum() == 32 * 32
    distorted = np.array(augmentation.transform_for_training(KEY, images))
    areas = distorted.sum((1, 2, 3)) / distorted.max((1, 2, 3)) / 32**2
    assert 1.3**-2 < areas.min() < 0.8
    assert 1.2 < areas.max() < 1.3**2
    assert distorted.max((1, 2, 3)).std() == pytest.approx(0.14, abs=0.04)
