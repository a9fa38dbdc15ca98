"""What the command's nets see of the data, and what its export and its images give back."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from keras_gapctl import streams
from keras_gapctl.cli import classes, figures
from keras_gapctl.cli.arguments import parse_arguments
from keras_gapctl.cli.job import Job
from keras_gapctl.cli.scaling import fit_scaling
from keras_gapctl.utils.images import has_image_shape


def normal(*arguments):
    return np.random.default_rng(0).normal(*arguments)


def scale_rows(rows, kind=None):
    scaling = fit_scaling(streams.load(rows), kind)
    return scaling, scaling.samples.take(slice(None))[0]


def make_job(directory, *arrays, options=()):
    np.savez(directory / "data.npz", *arrays)
    return Job(parse_arguments(["train", f"--dataset={directory}/data.npz", *options]))


@given(
    st.sampled_from(["f8", "f4", "i2", "u2", "?"]).flatmap(
        lambda dtype: arrays(
            dtype,
            array_shapes(min_dims=2, max_dims=4, max_side=5),
            elements=st.booleans() if dtype == "?" else st.integers(0, 9999),
        )
    )
)
def test_any_array_comes_back_in_its_own_units_and_shape(rows):
    images = has_image_shape(rows.shape[1:])
    scaling, seen = scale_rows(rows, "images" if images else "table")
    assert np.abs(seen).max() < 3
    np.testing.assert_allclose(scaling.decode(seen), rows.astype(float), atol=0.01, strict=True)


def test_a_constant_column_changes_nothing_for_the_nets(tmp_path):
    rows = normal([10, 900], [3, 50], (1000, 2))
    job = make_job(tmp_path, np.c_[rows, np.full(1000, 0.1), [0.3, 0.1 + 0.2] * 500])
    seen = job.samples.take(slice(None))[0]
    np.testing.assert_allclose(seen[:, :2], scale_rows(rows)[1], atol=1e-5)
    assert not seen[:, 2:].any()
    made = job.build_model().generate(4)
    assert made[:, :2].all() and not made[:, 2:].any()


def test_a_daily_column_of_hourly_rows_has_its_true_spread():
    hours = np.arange(240_000)
    seen = scale_rows(np.c_[hours % 24, hours])[1].astype(float)
    np.testing.assert_allclose([seen.mean(0), seen.std(0)], [[0, 0], [1, 1]], atol=1e-4)


@pytest.mark.parametrize(
    "means", [[1e5, 20, 0.5], [1e5] * 9 + [0.5], [1e5] + [0.5] * 23], ids=lambda means: len(means)
)
def test_series_keep_their_means_and_their_shape(means):
    scaling, seen = scale_rows(normal(means, np.multiply(means, 0.1), (500, 24, len(means))))
    assert not scaling.is_image
    np.testing.assert_allclose(seen.std(axis=0), 1, atol=1e-3)
    outputs = keras.Input(seen.shape[1:])
    exported = keras.Model(outputs, scaling.decode(outputs))(seen)
    assert exported.shape == (500, 24, len(means))
    np.testing.assert_allclose(np.mean(exported, (0, 1)), means, rtol=0.01)


def test_images_of_any_type_fill_the_generators_range():
    digits = streams.load("digits").rows[:200, ..., 0]
    fields = normal([1e5, 20, 0.5], [100, 2, 0.1], (9, 8, 8, 3))
    for rows in (digits / 16, digits > 8, (digits > 8).astype(np.uint8), digits, fields):
        scaling, seen = scale_rows(rows)
        np.testing.assert_allclose([-seen.min((0, 1, 2)), seen.max((0, 1, 2))], 1, atol=1e-3)
        np.testing.assert_allclose(scaling.decode(seen), rows, 1e-5, 1e-5)
        assert scaling.get_output_range() == pytest.approx([float(rows.min()), float(rows.max())])
    assert scale_rows(digits * 15)[0].get_output_range() == [-1, 1]
    assert not scale_rows(digits, "table")[0].is_image


def test_a_table_of_bytes_is_generated_in_its_own_units():
    rows = np.array([[1, 255], [5, 0], [3, 40]], np.uint8)
    scaling, seen = scale_rows(rows)
    np.testing.assert_allclose(seen.std(axis=0), 1, atol=1e-5)
    np.testing.assert_allclose(scaling.decode(seen), rows, atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (np.eye(3)[[2, 0, 2]], ["0", "2"]),
        (np.array([7, 3, 7], object), ["3", "7"]),
        (np.array([[b"dog"], [b"cat"], [b"dog"]]), ["cat", "dog"]),
    ],
)
def test_labels_of_any_form_become_named_classes(tmp_path, labels, names):
    job = make_job(tmp_path, np.eye(3), labels, options=["--conditional"])
    assert (job.class_names, job.samples.labels.tolist()) == (names, [1, 0, 1])


@pytest.mark.parametrize(
    ("shape", "options", "augment"),
    [
        ((10_000, 2, 2, 1), [], "auto"),
        ((10_001, 2, 2, 1), [], None),
        ((10_001, 2, 2, 1), ["--augment=on", "--game=hinge"], "auto"),
        ((9, 2, 2, 1), ["--augment=off"], None),
        ((9, 4), ["--game=hinge"], None),
    ],
)
def test_small_sets_of_images_are_augmented(tmp_path, shape, options, augment):
    assert (
        make_job(tmp_path, normal(0, 1, shape), options=options).build_model().game.augment
        == augment
    )


def test_a_class_is_never_mistaken_for_another():
    assert classes.get_class_index("café", ["bar", "cafe\u0301"]) == 1
    with pytest.raises(ValueError, match="one of 1, 2"):
        classes.get_class_index("0", ["1", "2"])


@settings(max_examples=8)
@given(st.text(st.characters(), min_size=1))
def test_a_sheet_shows_real_beside_generated_under_any_name(name):
    images, labels = np.zeros((4, 400, 200, 3)), np.array([0, 0, 1, 1])
    red, blue = (
        figures.LabelledSamples(images + colour, labels) for colour in ([1, 0, 0], [0, 0, 1])
    )
    sheet = figures.draw_image_sheet({"Generated": red, "Real": blue}, ["猫\udcff", name], 0, 1)
    row = np.asarray(sheet)[sheet.height // 4]
    reds, blues = (np.flatnonzero((row == c).all(1)) for c in ([255, 0, 0], [0, 0, 255]))
    assert len(reds) == len(blues) == 400 and reds.max() < blues.min()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1,), (24, 3)])
def test_other_data_is_charted_with_a_colour_for_each_class(shape):
    drawn = figures.LabelledSamples(normal(0, 1, (6, *shape)), np.arange(6) % 2)
    chart = figures.draw_chart({"Generated": drawn, "Real": drawn}, ["$\\猫$", "_b"])
    colours = {colour for _, colour in chart.convert("RGB").getcolors(2**24)}
    assert chart.width > 1400 and {(31, 119, 180), (255, 127, 14)} <= colours


def test_standardised_outputs_stay_within_each_features_range():
    rows = np.float32([[0, 5], [0, 7], [9, 6]])
    scaling, outputs = fit_scaling(streams.load(rows), None), keras.Input((2,))
    extremes = np.float32([[-50, 50], [50, -50]])
    for decode in scaling.decode, keras.Model(outputs, scaling.decode(outputs)):
        np.testing.assert_array_equal(decode(extremes), [[0, 7], [9, 5]])


@pytest.mark.parametrize(("options", "expected"), [([], True), (["--augment=off"], False)])
def test_the_law_may_augment_a_large_set_unless_that_is_declined(tmp_path, options, expected):
    job = make_job(tmp_path, normal(0, 1, (10_001, 2, 2, 1)), options=options)
    assert job.build_controller(job.settings).law.law.augment == expected
