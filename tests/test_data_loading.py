"""Data is read in its own range, shape and layout."""

import errno
import pickle
import zipfile
from decimal import Decimal
from unittest.mock import Mock

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps
from support import DATA

from keras_gapctl import streams
from keras_gapctl.games.data import as_batch
from keras_gapctl.model.data_adapters import create_data_adapter

RANDOM = np.random.default_rng(0)
GREY = RANDOM.integers(0, 256, (6, 8), np.uint8)
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def save_images(root, *directories, count=1):
    for directory in directories:
        (root / directory).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.fromarray(GREY).save(root / directory / f"{number}.png")


def values(source, **options):
    return streams.load(source, **options).take(slice(None))[0]


def test_bytes_that_are_not_pixels_keep_their_values():
    ratings = RANDOM.integers(1, 6, (50, 7), np.uint8)
    np.testing.assert_array_equal(values(ratings), ratings)
    np.testing.assert_array_equal(values(ratings[:, 0]), ratings[:, :1])


@pytest.mark.parametrize(
    ("white", "dtype", "name"),
    [(1, "u1", "a.png"), (20, "u1", "a.png"), (1, "u2", "a.png"), (4095, "u2", "a.tif")],
)
def test_images_that_use_a_part_of_their_type_fill_the_range(tmp_path, white, dtype, name):
    image = (RAMP * white).round().astype(dtype)
    Image.fromarray(image).save(tmp_path / name)
    for source in [tmp_path, image[None]][: 2 if dtype == "u1" else 1]:
        assert streams.load(source).white == white
        np.testing.assert_allclose(values(source).squeeze(), image / white * 2 - 1, atol=0.01)


def test_a_dim_photograph_stays_dim():
    assert values(np.full((1, 8, 8, 3), 102, np.uint8)) == pytest.approx(-0.2)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_upright_whatever_its_tag(tmp_path, name, orientation):
    stored = Image.fromarray(GREY)
    stored.getexif()[274] = orientation
    stored.save(tmp_path / name, exif=stored.getexif())
    upright = np.asarray(ImageOps.exif_transpose(stored))
    np.testing.assert_array_equal(streams.load(tmp_path).rows[:1], upright[None, ..., None])


def test_a_stack_of_images_is_not_taken_for_its_first_page(tmp_path):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page.reduce(2)])
    assert streams.load(tmp_path).shape == (6, 8, 1)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    with pytest.raises(ValueError, match=r"a\.tif is a stack"):
        streams.load(tmp_path)


def test_a_split_is_the_one_that_was_asked_for(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=DATA, y=np.ones(80), x_test=DATA[:5], X_val=DATA[:3])
    test = streams.load(path, split="test")
    assert (len(test), test.labels) == (5, None)
    assert (len(streams.load(path)), len(streams.load(path, "validation"))) == (80, 3)

    np.savez(tmp_path / "whole.npz", x=DATA)
    np.save(tmp_path / "whole.npy", DATA)
    save_images(tmp_path, "pets/cat", "pets/dog")
    for source in (tmp_path / "whole.npz", tmp_path / "whole.npy", tmp_path / "pets", "digits"):
        with pytest.raises(ValueError, match=r"has no (split )?'test'"):
            streams.load(source, "test")


@pytest.mark.parametrize(
    ("parents", "others"),
    [
        ("train", ["val/cat", "test/cat", "test/dog"]),
        ("PetImages", ["__MACOSX/PetImages/cat"]),
        ("archive/Training_Set/training_set", ["archive/test_set/test_set/cat"]),
        ("seg_train", ["seg_test/dog", "seg_pred"]),
    ],
)
def test_classes_are_found_below_splits_and_wrappers(tmp_path, parents, others):
    save_images(tmp_path, f"{parents}/cat", f"{parents}/dog", count=2)
    save_images(tmp_path, *others)
    samples = streams.load(tmp_path)
    assert (samples.class_names, samples.labels.tolist()) == (("cat", "dog"), [0, 0, 1, 1])


def test_a_directories_splits_are_told_from_its_classes(tmp_path):
    save_images(tmp_path, "a/train/cat", "a/test/dog", "b/bus", "b/train", "c/val", "c/test")
    for source in (tmp_path / "a", tmp_path / "a" / "test"):
        assert streams.load(source, "test").class_names == ("dog",)
    assert streams.load(tmp_path / "b").class_names == ("bus", "train")
    with pytest.raises(ValueError, match="has the splits test, val"):
        streams.load(tmp_path / "c")


def test_links_and_run_directories_add_no_images(tmp_path):
    save_images(tmp_path, "photos/cat", "elsewhere", count=10)
    root = tmp_path / "photos"
    save_images(root, "saved_models/old/generator/..")
    for name in ("run.json", "generator/saved_model.pb"):
        (root / "saved_models" / "old" / name).touch()
    for name, target in {"again": ".", "up": "..", "alias": "cat", "dog": "../elsewhere"}.items():
        (root / name).symlink_to(target)
    samples = streams.load(root)
    assert (len(samples), samples.class_names) == (20, ("cat", "dog"))


@given(arrays(np.float32, (6, 2), elements=st.floats(-9, 9, width=32)), arrays(bool, 6))
def test_a_dataframes_objects_are_read_as_numbers(numbers, flags):
    table = np.c_[numbers.astype(object), flags.astype(object)]  # as NumPy converts a DataFrame
    labels = np.arange(6).astype(object)
    feed = create_data_adapter(table, labels, 6, False, 0)
    for x, y in (
        streams.load((table, labels)).take(slice(None)),
        next(feed.iterate_batches(0, 0, False)),
    ):
        np.testing.assert_array_equal(x, np.c_[numbers, flags], strict=True)
        np.testing.assert_array_equal(y, np.arange(6), strict=True)


def test_labels_that_are_absent_or_text_stay_out_of_a_batch():
    for labels in (None, np.array(["cat"] * 80, object), np.array([None, "cat"] * 40)):
        assert len(as_batch((DATA, labels))) == 1


def test_saved_objects_and_records_are_read(tmp_path):
    table = np.array([[0.5, True], [np.float32(2), np.int8(3)]], object)
    np.savez(tmp_path / "a.npz", x=table.T, y=np.array(["кот", np.str_("dog")], object))
    np.save(tmp_path / "a.npy", table)
    np.save(tmp_path / "records.npy", np.array([(0.5, 1), (2, 3)], "f8,i2"))
    assert streams.load(tmp_path / "a.npz").labels.tolist() == ["кот", "dog"]
    np.testing.assert_array_equal(values(tmp_path / "a.npz"), [[0.5, 2], [1, 3]])
    for name in ("a.npy", "records.npy"):
        np.testing.assert_array_equal(values(tmp_path / name), [[0.5, 1], [2, 3]])


def test_each_kind_of_wrong_file_gets_its_own_advice(tmp_path):
    save_images(tmp_path, ".")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.write(tmp_path / "0.png")
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    (tmp_path / "rows.pkl").write_bytes(pickle.dumps(DATA))
    np.save(tmp_path / "classes.npy", np.array([[Decimal(1)]]))
    np.save(tmp_path / "text.npy", np.array([[1.5, "red"]], object))
    for name, advice in {
        "photos.zip": "Unpack it",
        "rows.csv": "tables.read_csv",
        "0.png": "single image",
        "rows.pkl": "not a .npy or .npz file",
        "classes.npy": "objects of the type decimal.Decimal",
        "text.npy": "holds 'red'",
    }.items():
        with pytest.raises(ValueError, match=advice):
            streams.load(tmp_path / name)


@pytest.mark.parametrize("max_value", [255, 1023, 4095, 65535])
@pytest.mark.parametrize(("suffix", "channels"), [("png", 3), ("png", 4), ("tif", 3)])
def test_16_bit_colour_keeps_256_levels(tmp_path, max_value, suffix, channels):
    levels = np.arange(256).reshape(8, 32, 1).repeat(3, 2)
    levels[..., 1] = 255 - levels[..., 1]
    stored = np.dstack([levels * max_value / 255, np.full((8, 32), 65535)]).round()
    imagecodecs.imwrite(tmp_path / f"a.{suffix}", stored[..., :channels].astype("u2"))
    np.testing.assert_array_equal(streams.load(tmp_path).rows[:1][0], levels)


@pytest.mark.parametrize("length", [6, 40])
def test_a_truncated_ppm_is_named(tmp_path, length):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.ppm")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"a\.ppm.*Convert, replace or remove"):
        streams.load(tmp_path)


def test_an_array_larger_than_the_address_space_is_named(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", GREY)
    monkeypatch.setattr("mmap.mmap", Mock(side_effect=OSError(errno.ENOMEM, "no memory")))
    with pytest.raises(ValueError, match=r"a\.npy is too large.*Save fewer samples"):
        streams.load(tmp_path / "a.npy")
