"""Arrays in .npz files, IDX files and Python, and Hugging Face's parquet files."""

import gzip
import io
import json
import os
import pickle
import struct

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

import resnets
from resnets import build
from resnets.config.resolver import resolve
from resnets.data import sources
from resnets.data.class_matching import match_classes
from resnets.errors import ConfigError, DataError
from tests.support import read_corruptions, to_dotted_names

PIXELS = np.random.default_rng(0).integers(256, size=(26, 6, 6), dtype=np.uint8)
LABELS = np.arange(26) % 2
ARRAYS = {
    "x_train": PIXELS[:20],
    "y_train": LABELS[:20],
    "x_test": PIXELS[20:],
    "y_test": LABELS[20:],
}


def make_config(data, recipe="quickstart", **overrides):
    settings = {"data.name": "arrays", "data.dir": data} | to_dotted_names(overrides)
    return resnets.load_config(recipe, settings)


def load_data(*arguments, **overrides):
    return resnets.load_data(make_config(*arguments, **overrides))


def convert_arrays(role, convert):
    return {name: convert(array) if name[0] == role else array for name, array in ARRAYS.items()}


def assert_has_arrays(dataset):
    np.testing.assert_array_equal(dataset.test.images[..., 0], ARRAYS["x_test"])
    np.testing.assert_array_equal(dataset.test.labels, ARRAYS["y_test"])
    actual = zip(
        (image[..., 0].tobytes() for image in dataset.train.images),
        dataset.train.labels,
        strict=True,
    )
    expected = zip((image.tobytes() for image in ARRAYS["x_train"]), ARRAYS["y_train"], strict=True)
    assert sorted(actual) == sorted(expected)


def write_idx(directory, suffix="-idx{}-ubyte.gz"):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in ARRAYS.items():
        stem = (
            f"{'train' if 'train' in name else 't10k'}-{'images' if name[0] == 'x' else 'labels'}"
        )
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        content = header + array.astype(np.uint8).tobytes()
        compressed = gzip.compress(content, mtime=0) if suffix.endswith(".gz") else content
        (directory / (stem + suffix.format(array.ndim))).write_bytes(compressed)
    return directory


def test_every_form_of_the_same_arrays_is_the_same_data_set(tmp_path):
    np.savez_compressed(tmp_path / "keras.npz", **ARRAYS)
    (tmp_path / "medmnist").mkdir()
    names = "train_images", "train_labels", "test_images", "test_labels"
    np.savez(tmp_path / "medmnist" / "a.npz", **dict(zip(names, ARRAYS.values(), strict=True)))
    write_idx(tmp_path / "torchvision" / "MNIST" / "raw", "-idx{}-ubyte")
    write_idx(tmp_path / "torchvision" / "MNIST" / "raw")
    forms = [
        *(tmp_path / name for name in ("keras.npz", "medmnist", "torchvision")),
        write_idx(tmp_path / "debian"),
        write_idx(tmp_path / "unpacked", ".idx{}-ubyte"),
        np.load(tmp_path / "keras.npz"),
        ((PIXELS[:20], LABELS[:20].tolist()), (PIXELS[20:], LABELS[20:])),
        ARRAYS | {"x_train": PIXELS[19::-1], "y_train": LABELS[19::-1]},
        convert_arrays("x", lambda x: x / 255),
        convert_arrays("x", lambda x: (x / 255).astype(np.float16)),
        convert_arrays("x", lambda x: x.astype(np.float32)[:, None]),
        convert_arrays("x", lambda x: x.astype(np.int64).reshape(len(x), -1)),
        convert_arrays("y", lambda y: np.eye(2)[y]),
        convert_arrays("y", lambda y: y[:, None].astype(float)),
    ]
    config = resnets.load_config("quickstart", {"data.name": "arrays"})
    config.data.dir = ARRAYS
    expected = resnets.load_data(config)
    assert resolve(config).data.shape == (6, 6, 1)
    assert expected.class_names == ("0", "1")
    assert_has_arrays(expected)
    for form in forms:
        dataset = load_data(form)
        assert dataset.fingerprint == expected.fingerprint
        np.testing.assert_array_equal(dataset.train.images, expected.train.images)
        np.testing.assert_array_equal(dataset.test.images, expected.test.images)
    assert load_data(ARRAYS | {"y_train": 1 - LABELS[:20]}).fingerprint != expected.fingerprint


@pytest.mark.parametrize(
    ("arrays", "class_names"),
    [
        (convert_arrays("y", lambda y: 2 * y - 1), ("-1", "1")),
        (convert_arrays("y", lambda y: np.array(["cat", "dog"], object)[y]), ("cat", "dog")),
        (ARRAYS | {"class_names": np.array([b"z", b"a"])}, ("z", "a")),
    ],
)
def test_labels_name_their_classes(arrays, class_names):
    assert_has_arrays(dataset := load_data(arrays))
    assert dataset.class_names == class_names


def test_integer_labels_are_output_indices_of_a_model_with_named_classes():
    indices = match_classes(
        ["0", "2"], ["cat", "dog", "ship"], is_imported=False, has_label_order=True
    )
    assert indices.tolist() == [0, 2]


def test_missing_splits_are_held_out_whatever_the_order_of_the_rows():
    images = np.random.default_rng(0).integers(256, size=(200, 4, 5, 3))
    dataset = load_data((images, np.arange(200) % 10), data__validation=True)
    assert [len(s) for s in (dataset.train, dataset.validation, dataset.test)] == [162, 18, 20]
    assert len(set(dataset.test.labels)) > 5
    assert dataset.test.images.shape[1:] == (4, 5, 3)
    explicit = ARRAYS | {"x_val": 255 - PIXELS[:3], "y_val": LABELS[:3]}
    assert len(load_data(explicit, data__validation=True).validation) == 3


def test_a_test_image_that_is_also_a_training_image_is_not_scored(capsys):
    assert len(load_data(ARRAYS | {"x_test": PIXELS[19:25]}).test) == 5
    assert "test x_test[0] = train x_train[19]" in capsys.readouterr().err


def test_an_imagenet_recipe_streams_arrays_as_rgb():
    test = load_data(ARRAYS, "imagenet_torch", data__size=6, eval__shorter_side=6).test
    np.testing.assert_array_equal(test[:].images, np.stack(3 * [PIXELS[20:]], -1))
    assert pickle.loads(pickle.dumps(test.source))[1] == test.source[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test: it has x_train, y_train, x_test"),
        ({"y_train": LABELS[:19]}, "20 images in x_train, and 19 labels in y_train"),
        ({"y_test": LABELS[20:] + 1}, "test label 2, which has no training images"),
        ({"y_train": 0 * LABELS[:20], "y_test": 0 * LABELS[20:]}, "has one class"),
        ({"y_train": LABELS[:20] / 3}, "expected one integer, string or one-hot row"),
        ({"y_train": np.ones((20, 2))}, "expected one integer, string or one-hot row"),
        ({"y_test": np.array(6 * ["a"])}, "string labels in one split"),
        ({"class_names": ["only"]}, "label 1, which is not one of its 1 named classes"),
        ({"x_test": PIXELS[20:, 1:]}, "different image shapes"),
        ({"x_test": PIXELS[20:] / 255}, "0 to 1 in one split, and to 255 in another"),
        ({"x_train": PIXELS[:20] / 127.5 - 1}, "x_train .* values from -1 to 1"),
        ({"x_train": PIXELS[:20].astype(int) * 16}, "x_train .* values from 0 to 4080"),
        ({"x_train": np.full((20, 6, 6), np.nan)}, "values from nan"),
        ({"x_train": np.zeros((20, 6, 6, 4))}, r"shape \(20, 6, 6, 4\)"),
        ({"x_train": PIXELS[:0]}, "has 0 values"),
        ({"x_train": [PIXELS[0], PIXELS[0, 1:]]}, "not a rectangular array"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(changes, message):
    with pytest.raises(DataError, match=message):
        load_data({name: a for name, a in (ARRAYS | changes).items() if a is not None})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data__color_jitter": 0.4}, "needs RGB"),
        ({"data__shape": (6, 8, 1), "data__distort": True}, "needs square images"),
        ({"data__shape": (6, 6)}, "must be .height, width, channels."),
        ({"data__dir": None}, "needs --config.data.dir=PATH to an .npz"),
    ],
)
def test_settings_that_do_not_suit_the_arrays_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        resolve(make_config(ARRAYS, **overrides))


def test_an_npz_with_objects_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS | {"y_train": LABELS[:20].astype(object)})
    with pytest.raises(DataError, match="array of Python objects"):
        load_data(tmp_path)


def test_an_idx_header_that_exceeds_memory_is_refused(tmp_path):
    header = struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**10, 2**10)
    (write_idx(tmp_path) / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header))
    with pytest.raises(DataError, match="ubyte.gz needs .* GB of memory"):
        load_data(tmp_path)


def write_parquet(path, images, labels, class_names=("cat", "dog")):
    cells = []
    for image in images:
        Image.fromarray(image).save(buffer := io.BytesIO(), "png")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    features = {"image": {"_type": "Image"}, "label": {"names": class_names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if class_names else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table({"image": cells, "label": labels}, metadata=metadata)
    parquet.write_table(table, path, row_group_size=4, write_page_checksum=True)
    return path


def write_repository(root):
    for index, rows in enumerate([slice(9), slice(9, 20)]):
        write_parquet(
            root / f"data/train-0000{index}-of-00002-ab12.parquet", PIXELS[rows], LABELS[rows]
        )
    write_parquet(root / "data/validation-00000-of-00001.parquet", PIXELS[20:], LABELS[20:])
    write_parquet(root / "data/test-00000-of-00001.parquet", 255 - PIXELS[:2], [-1, -1])
    (root / "assets").mkdir()
    Image.fromarray(PIXELS[0]).save(root / "assets" / "banner.png")
    return root


@pytest.mark.parametrize("name", ["folder", "arrays"])
def test_a_hugging_face_repository_is_read_as_it_is_cloned(name, tmp_path):
    dataset = load_data(write_repository(tmp_path), data__name=name)
    assert dataset.class_names == ("cat", "dog")
    assert_has_arrays(dataset)
    # A training image is recognised in any format.
    np.testing.assert_array_equal(dataset.test.image_digests, load_data(ARRAYS).test.image_digests)


def test_parquet_images_stream_from_a_copy_that_is_restored_if_deleted(tmp_path):
    for split, rows in ("train", slice(20)), ("test", slice(20, None)):
        labels = np.array(["cat", "dog"])[LABELS[rows]]
        write_parquet(tmp_path / "default" / split / "0000.parquet", PIXELS[rows], labels, None)
    for _ in range(2):
        dataset = load_data(tmp_path, data__name="pets", data__size=6, eval__shorter_side=6)
        assert dataset.class_names == ("cat", "dog")
        np.testing.assert_array_equal(dataset.test[:].images[..., 0], PIXELS[20:])
        assert pickle.loads(pickle.dumps(dataset.test.source))[1] == dataset.test.source[1]
        dataset.test.source._index[0].unlink()


def test_a_cifar_model_is_evaluated_on_a_lone_test_file(tmp_path):
    file = write_parquet(tmp_path / "test-00000-of-00001.parquet", PIXELS, LABELS)
    np.savez(tmp_path / "test.npz", x_test=PIXELS, y_test=LABELS)
    for path in file, tmp_path / "test.npz":
        config = resolve(resnets.load_config("cifar_preact", {"data.dir": path}))
        dataset = build.open_dataset(config, for_evaluation=True)
        assert (len(dataset.train), dataset.test.images.shape) == (0, (26, 32, 32, 3))


def test_a_cifar_model_is_evaluated_on_another_parquet_data_set(tmp_path):
    for split, rows in ("train", slice(20)), ("test", slice(20, None)):
        write_parquet(tmp_path / f"{split}.parquet", PIXELS[rows], LABELS[rows])
    config = resolve(resnets.load_config("cifar_preact", {"data.dir": tmp_path}))
    assert build.open_dataset(config, for_evaluation=True).test.images.shape == (6, 32, 32, 3)


def test_deleted_arrays_are_requested_again():
    config = make_config((PIXELS, 1 - LABELS))
    os.remove(config.data.dir)
    with pytest.raises(DataError, match="cached copy of arrays from Python"):
        resnets.load_data(config)


def test_incomplete_or_ambiguous_parquet_files_are_refused(tmp_path):
    extra = write_parquet(
        write_repository(tmp_path) / "other/train-00000-of-00001.parquet", PIXELS, LABELS
    )
    with pytest.raises(DataError, match="has several data sets"):
        load_data(tmp_path)
    write_parquet(extra, PIXELS[:2], [0, None])
    with pytest.raises(DataError, match="one integer or string in every row"):
        load_data(extra)
    parquet.write_table(pyarrow.table({"text": ["a"], "label": [0]}), extra)
    with pytest.raises(DataError, match="has the columns text, label"):
        load_data(extra)
    min(tmp_path.glob("data/train*")).unlink()
    with pytest.raises(DataError, match="has 1 of the 2 files"):
        load_data(tmp_path / "data")


@pytest.mark.parametrize("file_format", ["npz", "idx", "idx.gz", "parquet"])
def test_a_damaged_file_is_read_or_named(file_format, tmp_path):
    if file_format == "npz":
        np.savez(file := tmp_path / "a.npz", **ARRAYS)
    elif file_format == "parquet":
        file = write_parquet(tmp_path / "train.parquet", PIXELS[:6], LABELS[:6])
    else:
        suffix = "-idx{}-ubyte" + file_format.removeprefix("idx")
        file = next(write_idx(tmp_path, suffix).glob("train-images*"))

    def read_training_rows():
        splits = sources.open_collection("arrays", str(tmp_path), validation=False).splits
        return splits["train"].digests_and_labels.tolist()

    expected = read_training_rows()
    for actual in read_corruptions(file, 100, read_training_rows):
        # A plain IDX file has no checksum, and neither has a parquet file's metadata.
        assert actual == expected or (
            file_format in ("idx", "parquet") and len(actual) == len(expected)
        )
