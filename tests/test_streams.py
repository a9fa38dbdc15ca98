import itertools
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from keras_gapctl import streams
from keras_gapctl.streams import image_directory
from keras_gapctl.streams import tfds as tfds_source

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 6, 8, 3), np.uint8)
LABELS = np.arange(30) % 5


@pytest.mark.parametrize(
    "make", [streams.stationary, streams.rotating_classes, streams.rotating_images]
)
@given(start=st.integers(0, 2000), seed=st.integers(0, 99))
def test_a_stream_can_start_at_any_step(make, start, seed):
    whole, late = (make((IMAGES, LABELS), seed=seed, start_step=at) for at in (None, start))
    np.testing.assert_array_equal([whole[start], whole[start + 1]], list(itertools.islice(late, 2)))
    assert not np.array_equal(whole[start], make((IMAGES, LABELS), seed=seed + 1)[start])


def test_classes_rotate_with_the_phase():
    stream = streams.rotating_classes((IMAGES, LABELS), period=10, labels=True)
    seen = [(stream.phase(step), set(stream[step][1])) for step in (0, 9, 10, 29, 30)]
    assert seen == [(0, {0, 1}), (0, {0, 1}), (1, {2, 3}), (2, {4}), (3, {0, 1})]


def test_images_turn_as_scipy_turns_them():
    rotate_images = streams.rotating_images(IMAGES, period=10, degrees=20)[15]
    upright = streams.stationary(IMAGES)[15]
    expected = ndimage.rotate(upright, 30, (1, 2), reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(rotate_images, expected, atol=1e-5)


def test_pixels_are_scaled_and_floats_are_not():
    pixels, floats = np.array([[0, 255]], np.uint8), np.array([[0.0, 255.0]])
    np.testing.assert_allclose(streams.stationary(pixels)[0][0], [-1, 1], atol=1e-6)
    np.testing.assert_array_equal(streams.stationary(floats)[0][0], [0, 255])
    digits = streams.stationary("digits", batch_size=200)[0]
    assert (digits.shape, digits.min(), digits.max()) == ((200, 8, 8, 1), -1, 1)


@pytest.mark.parametrize(
    "names",
    [("x", "y"), ("x_train", "y_train"), ("X", "Y"), ("images", "labels"), ("arr_0", "arr_1")],
)
def test_npz_files_are_read_under_the_usual_names(tmp_path, names):
    np.savez_compressed(tmp_path / "a.npz", **{names[0]: IMAGES, names[1]: LABELS[:, None]}, z=[1])
    samples = streams.load(tmp_path / "a.npz")
    np.testing.assert_array_equal(samples.rows, IMAGES)
    np.testing.assert_array_equal(samples.labels, LABELS)


def test_bad_data_is_named(tmp_path):
    np.savez(tmp_path / "two.npz", a=IMAGES, b=IMAGES)
    np.save(tmp_path / "cut.npy", IMAGES)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:300])
    for message, attempt in {
        r"which of \['a', 'b'\]": lambda: streams.load(tmp_path / "two.npz"),
        "cut.npy is a truncated": lambda: streams.load(tmp_path / "cut.npy"),
        "holds no images": lambda: streams.load(tmp_path),
        "is empty": lambda: streams.load(IMAGES[:0]),
        r"no class \[7\]": lambda: streams.rotating_classes((IMAGES, LABELS), classes=[[0, 7]]),
        "needs one label": lambda: streams.rotating_classes(IMAGES),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_a_directory_as_people_save_it_equals_a_clean_one(tmp_path, monkeypatch):
    grey = IMAGES[0, ..., 0]
    rotate_images = Image.Exif()
    rotate_images[274] = 6
    (cats := tmp_path / "cats & co").mkdir()
    (dogs := tmp_path / "dogs" / "puppies").mkdir(parents=True)
    Image.fromarray(grey).save(cats / "plain.png")
    Image.fromarray(grey).convert("RGB").save(cats / "UPPER.PNG")
    Image.fromarray(grey).convert("RGBA").save(cats / "alpha.png")
    Image.fromarray(grey).convert("P").save(cats / "palette.gif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(dogs / "deep.png")
    Image.fromarray(np.rot90(grey)).save(dogs / "phone.png", exif=rotate_images)
    for stray in ("notes.txt", ".DS_Store", "cats & co/._to_scalar.png", "dogs/Thumbs.db"):
        (tmp_path / stray).write_text("not an image")

    monkeypatch.setattr(
        image_directory, "_CACHE_BYTES", 2 * grey.size * 3
    )  # four are decoded when drawn
    samples = streams.load(tmp_path)
    assert samples.class_names == ("cats & co", "dogs")
    assert samples.labels.tolist() == [0, 0, 0, 0, 1, 1]
    np.testing.assert_array_equal(
        samples.rows[np.arange(6)], np.tile(grey[..., None], (6, 1, 1, 1))
    )

    Image.new("RGB", (300, 100), "red").save(cats / "big.JPG")
    assert streams.load(tmp_path).shape == (64, 64, 3)
    (dogs / "broken.jpg").write_bytes((cats / "big.JPG").read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"broken\.jpg.*Convert, replace or remove"):
        streams.load(tmp_path)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("a.tif", ">u2"), ("a.tif", "<u2"), ("a.pgm", "u2"), ("a.tga", "u1"), ("a.jfif", "u1")],
)
def test_less_usual_formats_keep_their_brightness(tmp_path, name, dtype):
    level = 100 * np.iinfo(dtype).max // 255
    Image.fromarray(np.full((4, 4), level, dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(streams.load(tmp_path).rows[np.arange(1)], 100)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_images_without_a_white_point_are_refused(tmp_path, dtype):
    Image.fromarray(np.ones((4, 4), dtype)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif has 32-bit or signed pixels"):
        streams.load(tmp_path)


def test_an_undecodable_photo_is_not_skipped(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=r"b\.HEIC"):
        streams.load(tmp_path)


def test_a_prepared_tfds_data_set_loads_by_name(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    def prepare(name, images):
        image = tfds.features.Image(shape=images.shape[1:], dtype=images.dtype.type)
        label = tfds.features.ClassLabel(names=[f"class {i}" for i in range(len(images))])
        tfds.dataset_builders.store_as_tfds_dataset(
            name,
            "1.0.0",
            tfds.features.FeaturesDict({"image": image, "label": label}),
            {"train": [(i, {"image": image, "label": i}) for i, image in enumerate(images)]},
            data_dir=tmp_path,
        )

    prepare("made_here", IMAGES)
    samples = streams.load("made_here")
    np.testing.assert_array_equal(samples.rows[np.argsort(samples.labels)], IMAGES)
    assert samples.class_names[2] == "class 2"
    assert len(streams.load("made_here", "train[:10]")) == 10
    with pytest.raises(ValueError, match=r"has the splits \[.train.\]"):
        streams.load("made_here", "test[:10]")
    assert streams.load("made_here", image_size=4).shape == (4, 4, 3)

    prepare("deep", np.full((2, 8, 8, 1), 30_000, np.uint16))
    np.testing.assert_array_equal(streams.load("deep", image_size=5).take([0])[0], 30_000)
    prepare("binarized", np.ones((2, 8, 8, 1), np.uint8))
    np.testing.assert_array_equal(streams.load("binarized", image_size=5).take([0])[0], 1)


@pytest.mark.tensorflow
def test_an_unprepared_data_set_says_how_to_supply_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(tfds_source, "_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(
            tfds_source, "_CATALOGUE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}"
        )
        with pytest.raises(ConnectionError, match="TFDS_DATA_DIR"):
            streams.load("mnist")
    with pytest.raises(FileNotFoundError, match="not a file, a directory or a tfds data set"):
        streams.load("./no/such/directory")
