"""Class directories, ImageNet's archives and TFDS directories."""

import importlib.util
import io
import json
import os
import random
import shutil
import tarfile
import unicodedata

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2

import resnets
from resnets.config.resolver import resolve
from resnets.data import augmentation
from resnets.data.readers import imagenet_archives, tfds_directories
from resnets.data.resize_crop import ResizeAndCrop
from resnets.errors import DataError
from tests.support import (
    read_corruptions,
    read_file_tree,
    to_dotted_names,
    write_classes,
    write_tfds,
)

CLASSES = {"café": 12, "red pandas": 11, "train": 3}


def load_config(directory, name="folder", **overrides):
    settings = {
        "data.name": name,
        "data.dir": directory,
        "data.size": 16,
        "data.crop": "scale",
        **to_dotted_names(overrides),
    }
    return resnets.load_config("finetune", settings)


def load_data(*arguments, **overrides):
    return resnets.load_data(load_config(*arguments, **overrides))


def read_contents(dataset):
    first = next(dataset.train.iterate_training_batches(0, 8, range(1), np.arange(8)))
    parts = dataset.train[:], dataset.test[:], first
    return dataset.class_names, [(p.images.tobytes(), p.labels.tolist()) for p in parts]


def test_file_names_formats_and_hidden_files_do_not_change_a_data_set(tmp_path):
    clean, mixed = write_classes(tmp_path / "clean", CLASSES), tmp_path / "my photos"
    exif = Image.Exif()
    exif[274] = 6
    writers = [
        lambda image, stem: image.convert("RGBA").save(f"{stem}.PNG"),
        lambda image, stem: image.convert("CMYK").save(f"{stem}.tiff"),
        lambda image, stem: image.convert("P").save(f"{stem}.gif"),
        lambda image, stem: image.convert("RGB").save(f"{stem}.JPEG", "png"),
        lambda image, stem: image.rotate(90, expand=True).save(f"{stem}.png", exif=exif),
        lambda image, stem: Image.fromarray(np.array(image, np.uint16) * 257).save(f"{stem}.png"),
    ]
    for n, file in enumerate(sorted(clean.rglob("*.png"))):
        directory = mixed / unicodedata.normalize("NFD", file.parent.name)
        directory.mkdir(parents=True, exist_ok=True)
        writers[n % len(writers)](Image.open(file), directory / f"ñ {99 - n}")
        for ignored_name in ".DS_Store", "._1.jpg", "Thumbs.db", "notes.txt":
            (directory / ignored_name).write_text("not an image")
    shutil.copytree(clean / "café", mixed / ".ipynb_checkpoints")
    shutil.copytree(clean, mixed / "__MACOSX")
    before, dataset = read_file_tree(mixed), load_data(mixed)
    assert read_contents(dataset) == read_contents(load_data(clean))
    assert dataset.fingerprint == load_data(clean).fingerprint
    assert dataset.class_names == tuple(CLASSES)
    assert np.bincount(dataset.test[:].labels).tolist() == [2, 2, 1]
    assert len(dataset.train) == 21
    assert read_file_tree(mixed) == before


def test_directory_names_define_the_splits(tmp_path):
    write_classes(tmp_path / "Train", {"a": 10, "b": 10})
    write_classes(tmp_path / "val", {"b": 3}, seed=1)
    assert load_data(tmp_path).test[:].labels.tolist() == [1, 1, 1]
    held_out = load_data(tmp_path, data__validation=True)
    assert [len(s) for s in (held_out.train, held_out.validation, held_out.test)] == [18, 2, 3]
    write_classes(tmp_path / "test", {"a": 4}, seed=2)
    explicit = load_data(tmp_path, data__validation=True)
    assert [len(s) for s in (explicit.train, explicit.validation, explicit.test)] == [20, 3, 4]
    write_classes(tmp_path / "test", {"c": 1})
    with pytest.raises(DataError, match="test/c is a class that has no training images"):
        load_data(tmp_path)


def test_every_unreadable_image_is_named_at_the_start(tmp_path):
    load_data(write_classes(tmp_path, CLASSES))
    (tmp_path / "café" / "3.png").write_bytes((tmp_path / "café" / "3.png").read_bytes()[:200])
    (tmp_path / "train" / "empty.jpg").touch()
    with pytest.raises(DataError, match=r"café/3.png.*truncated.*\n.*train/empty.jpg"):
        load_data(tmp_path)


def test_a_link_is_followed_unless_it_loops(tmp_path):
    root = write_classes(tmp_path / "root", CLASSES)
    more = write_classes(tmp_path / "more", {"x": 5}, 1)
    (root / "café" / "more").symlink_to(more)
    assert len(load_data(root).unsplit) == 31
    (root / "café" / "again").symlink_to(root / "café")
    with pytest.raises(DataError, match="again links to a directory that contains it"):
        load_data(root)


def test_an_example_depends_only_on_its_seed_step_and_row(tmp_path):
    train = load_data(write_classes(tmp_path, CLASSES)).train

    def read_images(seed, steps, rows):
        return np.stack(
            [b.images for b in train.iterate_training_batches(seed, 7, steps, np.array(rows))]
        )

    all_rows = read_images(0, range(6), range(7))
    np.testing.assert_array_equal(read_images(0, range(4, 6), [2, 3, 4]), all_rows[4:, 2:5])
    assert (read_images(1, range(6), range(7)) != all_rows).any()
    labels = np.array(
        [b.labels for b in train.iterate_training_batches(0, 7, range(6), np.arange(7))]
    )
    epochs = labels.reshape(2, 21)
    assert [np.bincount(epoch).tolist() for epoch in epochs] == 2 * [[10, 9, 2]]
    assert (epochs[0] != epochs[1]).any()
    next_seed = [b.labels for b in train.iterate_training_batches(1, 7, range(3), np.arange(7))]
    assert (np.ravel(next_seed) != epochs[1]).any()


def encode_image(shade, size=(20, 24)):
    Image.new("RGB", size, (shade, 0, 0)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def make_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def test_imagenets_validation_directories_are_sufficient_to_evaluate(tmp_path):
    write_classes(tmp_path / "val", {"n01440764": 2, "n01443537": 3})
    dataset = load_data(tmp_path, "imagenet2012")
    assert (len(dataset.train), len(dataset.test)) == (0, 5)


def test_imagenets_archives_are_read_without_unpacking(tmp_path, capsys, monkeypatch):
    classes = {"n01443537": 1, "n01440764": 0, "n15075141": 999}
    inner = {
        f"{synset}.tar": make_tar(
            {f"{synset}_{n}.JPEG": encode_image(label % 256) for n in range(2)}
        )
        for synset, label in classes.items()
    }
    train, val = (tmp_path / name for name in imagenet_archives.ARCHIVES.values())
    train.write_bytes(make_tar(inner))
    val.write_bytes(
        make_tar({f"ILSVRC2012_val_{n:08}.JPEG": encode_image(10 + n) for n in (3, 1, 2)})
    )
    dataset = load_data(tmp_path, "imagenet2012")
    assert "not the whole of ImageNet" in capsys.readouterr().err
    examples = dataset.train[:]
    assert examples.labels.tolist() == [0, 0, 1, 1, 999, 999]
    assert (examples.images[:, 0, 0, 0] == examples.labels % 256).all()
    assert dataset.test[:].labels.tolist() == [65, 970, 230]  # As Caffe's val.txt begins.
    assert dataset.class_names[1].startswith("goldfish")
    assert resolve(load_config(tmp_path, "imagenet2012", data__classes=1000)).train.steps == 2
    original = train.read_bytes()
    train.unlink()
    assert len(load_data(tmp_path, "imagenet2012").test) == 3
    with monkeypatch.context() as patch, pytest.raises(DataError, match="exceeds the limit"):
        patch.setattr(imagenet_archives, "MAX_ARCHIVE_BYTES", len(original) - 1)
        train.write_bytes(original)
        load_data(tmp_path, "imagenet2012")
    train.write_bytes(original[:12_000])
    with pytest.raises(DataError, match="img_train.tar is truncated"):
        load_data(tmp_path, "imagenet2012")


def test_a_damaged_imagenet_archive_never_loses_or_relabels_an_image(tmp_path):
    inner = make_tar({f"{n}.JPEG": encode_image(n) for n in range(3)})[:3584]
    train, val = (tmp_path / name for name in imagenet_archives.ARCHIVES.values())
    train.write_bytes(make_tar(dict.fromkeys(["n01440764.tar", "n01443537.tar"], inner))[:8704])
    val.write_bytes(make_tar({"ILSVRC2012_val_00000001.JPEG": encode_image(0)}))

    def read_index():
        return (
            imagenet_archives.read_collection(tmp_path).splits["train"].shards[0].members.tolist()
        )

    expected = read_index()
    assert all(actual == expected for actual in read_corruptions(train, 60, read_index))


def make_record(shade, label):
    example = tf_example_pb2.Example()
    example.features.feature["image"].bytes_list.value.append(encode_image(shade, (9 + shade, 20)))
    example.features.feature["label"].int64_list.value.append(label)
    return example.SerializeToString()


def write_beans(root, file_format):
    splits = {
        "train": [[make_record(n, n % 3) for n in shard] for shard in (range(4), range(4, 9))],
        "validation": [[make_record(50, 2)]],
        "test": [[make_record(60, -1)]],
    }
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names="xyz")}
    return write_tfds(root, "beans", features, splits, file_format)


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_damaged_shard_is_read_correctly_or_named(file_format, tmp_path):
    shard = min(write_beans(tmp_path, file_format).glob("*train*"))

    def read_examples():
        source = tfds_directories.read_collection(shard.parent, "beans", verify=False).splits[
            "train"
        ]
        return [source[n] for n in range(9)]

    expected = read_examples()
    assert all(actual == expected for actual in read_corruptions(shard, 200, read_examples))


def test_a_tfds_set_may_have_three_supervised_keys(tmp_path):
    file = write_beans(tmp_path, "array_record") / "dataset_info.json"
    keys = {"tuple": {"items": [{"featureKey": key} for key in ("image", "label", "filename")]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"supervisedKeys": keys}))
    assert load_data(tmp_path, "beans").train[:].labels.tolist() == 3 * [0, 1, 2]


def test_a_bare_tfds_name_means_its_default_configuration(tmp_path):
    for config in "160px", "full":
        (directory := tmp_path / "beans" / config / "1.0.0").mkdir(parents=True)
        (directory / "dataset_info.json").touch()
        if config == "160px":
            assert tfds_directories.find_directory(tmp_path, "beans") == directory
    with pytest.raises(DataError, match="data.name=beans/160px or beans/full"):
        tfds_directories.find_directory(tmp_path, "beans")
    (tmp_path / "beans" / ".config").mkdir()
    (tmp_path / "beans/.config/metadata.json").write_text('{"default_config_name": "full"}')
    assert tfds_directories.find_directory(tmp_path, "beans") == directory
    assert tfds_directories.find_directory(tmp_path, "beans/160px").parent.name == "160px"


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_tfds_directory_is_read_across_its_shards(file_format, tmp_path):
    directory = write_beans(tmp_path, file_format)
    dataset = load_data(tmp_path, "beans")
    assert dataset.class_names == ("x", "y", "z")
    assert dataset.train[:].images[:, 0, 0, 0].tolist() == list(range(9))
    assert dataset.train[:].labels.tolist() == 3 * [0, 1, 2]
    assert dataset.test[:].labels.tolist() == [2]
    shard = min(directory.glob("*train*"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(DataError, match=f"{shard.name} is truncated"):
        load_data(tmp_path, "beans")


def write_one_variable_image(root, data_name, shade):
    """Writes a data set whose names, sizes and labels do not depend on `shade`."""
    Image.new("RGB", (8, 8), (shade, 0, 0)).save(buffer := io.BytesIO(), "bmp")
    image = buffer.getvalue()
    if data_name == "folder":
        (write_classes(root, {"a": 2, "b": 2}) / "a" / "x.bmp").write_bytes(image)
    elif data_name == "imagenet2012":
        root.mkdir()
        archive = make_tar({"ILSVRC2012_val_00000001.JPEG": image})
        (root / imagenet_archives.ARCHIVES["test"]).write_bytes(archive)
    else:
        example = tf_example_pb2.Example.FromString(make_record(0, 0))
        example.features.feature["image"].bytes_list.value[0] = image
        splits = {
            "train": [[example.SerializeToString(), make_record(1, 1)]],
            "test": [[make_record(2, 0)]],
        }
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names="xy")}
        write_tfds(root, "beans", features, splits, "array_record")
    for file in root.rglob("*"):
        os.utime(file, (0, 0))  # As when an archive is unpacked.
    return root


@pytest.mark.parametrize(
    ("data_name", "legacy_fingerprint"),
    [
        ("folder", "487894687a9347d9"),
        ("imagenet2012", "1b784813690337f5"),
        ("beans", "cb3463bb873afd46"),
    ],
)
def test_a_fingerprint_covers_every_image(data_name, legacy_fingerprint, tmp_path):
    first = load_data(write_one_variable_image(tmp_path / "[2027] data", data_name, 100), data_name)
    assert first.matches_fingerprint(legacy_fingerprint)  # As 0.4.0 computed it.
    copy = shutil.copytree(tmp_path / "[2027] data", tmp_path / "copy")
    assert load_data(copy, data_name).fingerprint == first.fingerprint
    shutil.rmtree(copy)
    assert not load_data(
        write_one_variable_image(copy, data_name, 101), data_name
    ).matches_fingerprint(first.fingerprint)


def test_bilinear_interpolation_is_used_when_set(tmp_path):
    test = load_data(write_classes(tmp_path, CLASSES), data__interpolation="bilinear").test
    resized = test.source[0][0].resize((24, 18), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(test[:1].images[0], np.array(resized)[1:17, 4:20])


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="it would download")
def test_preparing_a_stock_set_names_the_extra():
    with pytest.raises(DataError, match=r"needs TensorFlow to prepare beans.*\[tensorflow\]"):
        load_data(None, "beans")


def test_training_crops_cover_their_sources_ranges():
    def sample_box_sizes(crop, width):
        transform, rng = ResizeAndCrop(crop, 224, 224, 256), random.Random(0)
        boxes = np.array([transform.sample_training_box(rng, width, 375) for _ in range(3000)])
        assert (boxes >= 0).all()
        assert (boxes[:, 2:] <= (width, 375)).all()
        return (boxes[:, 2:] - boxes[:, :2]).T

    widths, heights = sample_box_sizes("scale", 500)
    np.testing.assert_allclose(widths, heights)
    np.testing.assert_allclose(np.quantile(375 * 224 / widths, [0, 0.5, 1]), [256, 368, 480], 0.02)
    widths, heights = sample_box_sizes("scale_aspect", 375)
    np.testing.assert_allclose(np.quantile(widths / heights, [0, 0.5, 1]), [3 / 4, 1, 4 / 3], 0.02)
    np.testing.assert_allclose(np.quantile(widths * heights / 375**2, [0, 1]), [0.08, 1], 0.04)


def test_ten_crops_are_the_centre_and_corners_of_the_resized_image_and_their_mirrors():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 45, 3), dtype="u1"))
    resized = np.array(image.resize((30, 20), Image.Resampling.BICUBIC), int)
    crops = [resized[y : y + 16, x : x + 16] for x, y in [(7, 2), (0, 0), (14, 0), (0, 4), (14, 4)]]
    expected = crops + [crop[:, ::-1] for crop in crops]
    np.testing.assert_allclose(
        ResizeAndCrop("scale", 16, 16, 20).transform_for_testing(image, 10), expected, atol=1
    )


def test_colour_jitter_equals_the_three_blends_in_any_order():
    pixels, key = np.random.default_rng(0).uniform(0, 255, (4, 5, 5, 3)), jax.random.key(0)
    factors = 1 + 0.4 * np.array(jax.random.uniform(key, (3, 4, 1, 1, 1), minval=-1))

    def to_grey(x):
        return (x @ [0.299, 0.587, 0.114])[..., None]

    references = [lambda x: 0, lambda x: to_grey(x).mean((1, 2), keepdims=True), to_grey]
    for order in (0, 1, 2), (2, 1, 0), (1, 0, 2):
        x = pixels
        for n in order:
            x = factors[n] * x + (1 - factors[n]) * references[n](x)
        np.testing.assert_allclose(augmentation.blend_colours(key, pixels, 0.4), x, atol=1e-3)


def test_lighting_varies_along_imagenets_principal_components():
    shifts = (
        augmentation.add_lighting_noise(jax.random.key(0), np.zeros((20_000, 1, 1, 3)), 0.1)[
            :, 0, 0
        ]
        / 255
    )
    variances, directions = np.linalg.eigh(np.cov(shifts.T))
    np.testing.assert_allclose(variances**0.5, [0.00045, 0.00188, 0.02175], rtol=0.03)
    np.testing.assert_allclose(np.abs(directions[:, 2]), [0.5675, 0.5808, 0.5836], atol=0.005)
