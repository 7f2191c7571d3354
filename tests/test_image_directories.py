"""Directory layouts, annotation files, unusual pixels, and small images in memory."""

import json
import re
import shutil
import threading
from pathlib import Path

import filelock
import numpy as np
import pytest
from PIL import Image

import resnets
from resnets import build
from resnets.config import identity
from resnets.config.resolver import resolve
from resnets.config.schema import unflatten
from resnets.config.settings import data as data_settings
from resnets.data import image_io, index_cache, passes
from resnets.data.examples import Examples
from resnets.data.readers import imagenet_archives
from resnets.data.readers.directory_layout import read_layout
from resnets.data.text_files import read_lines
from resnets.errors import ConfigError, DataError
from resnets.runs.file_io import write_outputs
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.training.legacy_pipeline import resolve_for_stored_runs
from tests.support import read_corruptions, to_dotted_names, write_classes

SYNSETS = "n01440764", "n01443537"


def make_config(directory, recipe="cifar_preact", **overrides):
    settings = {"data.name": "folder", "data.dir": directory} | to_dotted_names(overrides)
    return resnets.load_config(recipe, settings)


def load_data(*arguments, **overrides):
    return resnets.load_data(make_config(*arguments, **overrides))


def touch_images(root, directories):
    """Writes two empty image files per directory, so that any attempt to decode them fails."""
    for directory in directories.split():
        (root / directory).mkdir(parents=True, exist_ok=True)
        for name in "1.png", "2.png":
            (root / directory / name).touch()
    return root


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def make_pixels(seed, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize(
    ("train", "other", "other_split"),
    [
        ("TrainImages", "TestImages", "test"),
        ("train_data", "holdout", "test"),
        ("trainingset", "Held-Out", "test"),
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
        ("pets/training_set", "pets/dev", "validation"),
        ("train", "val/images", "validation"),
    ],
)
def test_splits_are_recognised_under_other_names(train, other, other_split, tmp_path):
    layout = read_layout(touch_images(tmp_path, f"{train}/cat {train}/dog {other}/dog"))
    classes = {split: list(listing) for split, listing in layout.splits.items()}
    assert classes == {"train": ["cat", "dog"], other_split: ["dog"]}
    assert not layout.ambiguities


@pytest.mark.parametrize(
    "directories", ["bus train", "invalid valid", "bullet_train test_tube", "a/images b/images"]
)
def test_classes_are_not_mistaken_for_splits(directories, tmp_path):
    assert resolve(make_config(touch_images(tmp_path, directories))).data.classes == 2


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("cats dogs test", "test in .* looks like a split"),
        ("cats dogs ValImages/cats", "ValImages in .* looks like a split"),
        ("cats dogs unseen/cats unseen/dogs", "unseen in .* looks like a split"),
        ("train test", "test and train in .* look like splits"),
        ("lernen/a lernen/b prüfen/a prüfen/b", "lernen and prüfen in .* look like splits"),
        (" ".join(f"fold{n}/a fold{n}/b" for n in range(4)), "fold3 in .* look like splits"),
        ("bus car train/diesel train/steam", "train may be a class like bus and car"),
        ("cats/train cats/test dogs/train dogs/test", "cats has splits inside a class"),
        ("train/a train/b holdout/a", "holdout is not named train, val or test"),
        ("train_1/a train_1/b train_2/a", "both look like the train split"),
        ("train/a train/b test/c", "test/c is a class that has no training images"),
        ("cats", "two or more class directories"),
        (".", "two or more class directories"),
    ],
)
def test_a_layout_mistake_is_refused_before_decoding(directories, message, tmp_path):
    with pytest.raises(DataError, match=message):
        load_data(touch_images(tmp_path, directories))


def test_a_class_count_confirms_an_ambiguous_layout(tmp_path):
    write_classes(tmp_path, {"control": 2, "test": 2})
    with pytest.raises(DataError, match="set data.classes=2"):
        load_data(tmp_path)
    assert load_data(tmp_path, data__classes=2).class_names == ("control", "test")


@pytest.mark.parametrize("link", ["train/birds", "val", "train/cats/more"])
def test_a_broken_link_is_named(link, tmp_path):
    (touch_images(tmp_path, "train/cats train/dogs") / link).symlink_to(tmp_path / "absent")
    with pytest.raises(DataError, match=f"{link} is a broken link"):
        load_data(tmp_path)


def test_outputs_inside_the_data_directory_are_not_data(tmp_path, capsys):
    fingerprint = load_data(write_classes(tmp_path, {"a": 3, "b": 3})).fingerprint
    figure = save_image(tmp_path / "runs" / "x" / "curves.png", make_pixels(0))
    figure.with_name("config.backup.json").touch()
    for directory in "a", "figures":
        write_outputs(tmp_path / directory, {"saliency.png": figure.read_bytes()})
    assert load_data(tmp_path).fingerprint == fingerprint
    assert "runs" not in capsys.readouterr().err


def test_unused_images_and_empty_classes_are_reported(tmp_path, capsys):
    save_image(write_classes(tmp_path, {"a": 2, "b": 2, "c": 0}) / "loose.png", make_pixels(0))
    assert load_data(tmp_path).class_names == ("a", "b")
    assert re.search(r"/c has no images.*\n.*not used.*loose.png", capsys.readouterr().err)


def test_all_unreadable_images_are_listed(tmp_path):
    touch_images(tmp_path, " ".join("abcdefghijk"))
    with pytest.raises(DataError, match="22 in total") as error:
        load_data(tmp_path)
    listed = Path(re.search(r"(\S+) lists them", str(error.value))[1]).read_text().splitlines()
    assert listed == sorted(map(str, tmp_path.rglob("*.png")))


def write_tiny_imagenet(root):
    for seed, synset in enumerate(SYNSETS):
        write_classes(root / "train" / synset, {"images": 3}, seed)
        (root / "train" / synset / f"{synset}_boxes.txt").touch()
    rows = []
    for index, label in enumerate([1, 0, 1]):
        save_image(root / "val" / "images" / f"val_{index}.JPEG", make_pixels(index))
        rows.append([f"val_{index}.JPEG", SYNSETS[label], "0", "32", "44", "62"])
    write_classes(root / "test", {"images": 2}, seed=5)
    (root / "val" / "val_annotations.txt").write_text("".join("\t".join(r) + "\n" for r in rows))
    return root / "val" / "val_annotations.txt", rows


def get_test_labels(dataset):
    paths = [Path(dataset.test.describe_image(index)) for index in range(len(dataset.test))]
    return [label for _, label in sorted(zip(paths, dataset.test[:].labels.tolist(), strict=True))]


def test_tiny_imagenet_is_read_as_it_unpacks(tmp_path):
    file, rows = write_tiny_imagenet(tmp_path / "tiny-imagenet-200")
    dataset = load_data(tmp_path)
    assert (dataset.class_names, len(dataset.train)) == (SYNSETS, 6)
    assert get_test_labels(dataset) == [1, 0, 1]
    expected = read_layout(tmp_path).splits
    for delimiter, encoding in (";", "utf-8-sig"), ('","', "utf-16"), (" ", "utf-8"):
        lines = ["Labels", "", *(f'"{delimiter.join(row[::-1])}"' for row in rows), ";;"]
        file.write_bytes("\r\n".join(lines).encode(encoding))
        assert read_layout(tmp_path).splits == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"val_0.JPEG n01440764", "has no label for .*val_1.JPEG"),
        (b"val_0.JPEG\n", "line 1: val_0 has no class"),
        (b"val_0.JPEG n01440764\nval_0.JPEG n01443537", "line 2: val_0 is labelled both"),
        ("Légende".encode("cp1252"), "is not UTF-8 text"),
    ],
)
def test_a_bad_annotation_file_is_named(content, message, tmp_path):
    write_tiny_imagenet(tmp_path)[0].write_bytes(content)
    with pytest.raises(DataError, match=f"val_annotations.txt.* {message}"):
        read_layout(tmp_path)


def test_a_damaged_annotation_file_never_relabels_an_image(tmp_path):
    file, _ = write_tiny_imagenet(tmp_path)
    expected = read_layout(tmp_path).splits
    assert all(
        s == expected for s in read_corruptions(file, 100, lambda: read_layout(tmp_path).splits)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_list_is_read_as_a_spreadsheet_saves_it(encoding, tmp_path):
    (file := tmp_path / "names.csv").write_bytes(
        'café;;\r\n\r\n"tench, ""Tinca""",\r\n 猫 \r\n;;\r\n'.encode(encoding)
    )
    assert read_lines(file) == ["café", 'tench, "Tinca"', "猫"]


def test_a_column_of_indices_orders_a_list(tmp_path):
    (file := tmp_path / "names.csv").write_text('2,"ship, big"\n0: cat\n1\tdog\n')
    assert read_lines(file) == ["cat", "dog", "ship, big"]
    file.write_text("0 stars\n1 star\n")
    assert read_lines(file) == ["0 stars", "1 star"]


@pytest.mark.parametrize("text", ["cat,12\ndog,5", "0;cat;Katze\n1;dog;Hund", "cat\t0\ndog\t1"])
def test_a_second_column_never_becomes_part_of_a_name(text, tmp_path):
    (file := tmp_path / "names.csv").write_text(text)
    with pytest.raises(DataError, match="names.csv has several columns"):
        read_lines(file)


def test_a_name_may_contain_a_delimiter(tmp_path):
    (file := tmp_path / "names.csv").write_text("tench, Tinca tinca\nhen")
    assert read_lines(file) == ["tench, Tinca tinca", "hen"]
    file.write_text('"Doe, Jane"\n"Roe, Richard"')
    assert read_lines(file) == ["Doe, Jane", "Roe, Richard"]


def test_kaggles_imagenet_is_labelled_with_or_without_its_solution_file(tmp_path):
    root, synsets = tmp_path / "ILSVRC" / "Data" / "CLS-LOC", imagenet_archives.read_synsets()
    write_classes(root / "train", {synsets[65]: 2, synsets[970]: 2})
    (exif := Image.Exif())[274] = 6
    for number in 1, 2:
        save_image(
            root / "val" / f"ILSVRC2012_val_{number:08}.JPEG",
            make_pixels(number, (8, 12, 3)),
            exif=exif,
        )
    save_image(root / "test" / "ILSVRC2012_test_00000001.JPEG", make_pixels(3))
    arguments = {"recipe": "imagenet_torch", "data__name": "imagenet2012", "data__size": 8}
    dataset = load_data(tmp_path, **arguments)
    assert get_test_labels(dataset) == [0, 1]  # Caffe's val.txt begins with 65 and 970.
    assert dataset.test.source[0][0].size == (12, 8)  # EXIF is ignored, as in the archives.
    assert get_test_labels(load_data(root / "val", **arguments)) == [0, 1]
    (tmp_path / "LOC_val_solution.csv").write_text(
        f"ImageId,PredictionString\nILSVRC2012_val_00000002,{synsets[65]} 1 2 3 4 {synsets[65]} 5 "
        f"6 7 8\nILSVRC2012_val_00000001,{synsets[970]} 1 2 3 4\n"
    )
    for directory in tmp_path, tmp_path / "ILSVRC", root:
        assert get_test_labels(load_data(directory, **arguments)) == [1, 0]


def test_imagenet_without_validation_labels_is_refused_before_decoding(tmp_path):
    touch_images(tmp_path, f"train/{SYNSETS[0]} train/{SYNSETS[1]} val")
    with pytest.raises(DataError, match="no labelled validation images"):
        load_data(tmp_path, "imagenet_torch", data__name="imagenet2012")


@pytest.mark.parametrize(("peak", "marker"), [(255, 0), (4095, 0), (1023, 65_535)])
def test_16_bit_images_of_a_small_range_are_refused(peak, marker, tmp_path):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    values = np.where(ramp, ramp * peak, marker).astype(np.uint16)
    dark = save_image(tmp_path / "a" / "dark.png", values)
    for index, name in enumerate("aabb"):
        save_image(
            tmp_path / name / f"{index}.png", (ramp * (65_535 - 999 * index)).astype(np.uint16)
        )
    assert load_data(tmp_path).train.images.max() > 240  # One image may be dark.
    with pytest.raises(DataError, match="dark.png has 16 bits but no value of 4,096"):
        image_io.open_image(dark)
    for file in tmp_path.rglob("?.png"):
        shutil.copy(dark, file)
    with pytest.raises(DataError, match="have 16 bits but no value of 4,096"):
        load_data(tmp_path)


def test_16_bit_colour_of_a_small_range_is_refused(tmp_path):
    import cv2

    cv2.imwrite(str(file := tmp_path / "x.png"), make_pixels(0).astype(np.uint16) * 16)
    with pytest.raises(DataError, match="16 bits but no value"):
        image_io.open_image(file)
    cv2.imwrite(str(file), make_pixels(0)[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(image_io.open_image(file), make_pixels(0))


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(("shade", "background"), [(255, 0), (240, 0), (0, 255), (128, 255)])
def test_a_shape_on_transparency_stays_visible(shade, background, suffix, tmp_path):
    mask = np.eye(8, dtype=np.uint8)
    pixels = np.dstack([*3 * [shade * mask], 255 * mask])
    image = image_io.open_image(save_image(tmp_path / f"x.{suffix}", pixels), channels=1)
    np.testing.assert_array_equal(image, np.where(mask, shade, background))


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_an_infrared_or_empty_fourth_band_is_not_transparency(suffix, tmp_path):
    bands = make_pixels(0, (8, 8, 4))
    for pixels in bands, bands * np.uint8([1, 1, 1, 0]):
        image = image_io.open_image(save_image(tmp_path / f"x.{suffix}", pixels))
        np.testing.assert_array_equal(image, bands[..., :3])


def test_a_png_with_a_large_colour_profile_is_read(tmp_path):
    file = save_image(tmp_path / "x.png", make_pixels(0), icc_profile=bytes(1_500_000))
    np.testing.assert_array_equal(image_io.open_image(file), make_pixels(0))


@pytest.fixture(scope="module")
def small_images(tmp_path_factory):
    """Returns a directory of 8×8 images, and its test pixels by file name."""
    root, pixels = tmp_path_factory.mktemp("small"), {}
    for seed, name in enumerate(["train/cat", "train/ship"] * 6 + ["test/cat", "test/ship"]):
        pixels[str(save_image(root / name / f"{seed}.png", make_pixels(seed)))] = make_pixels(seed)
    return root, pixels


def test_small_images_are_loaded_unchanged_with_the_recipes_augmentation(small_images, monkeypatch):
    root, pixels = small_images
    config = resolve(make_config(root))
    assert (config.data.shape, config.data.size, config.data.pad) == ((8, 8, 3), None, 4)
    assert build.make_network_spec(config).input_shape == (8, 8, 3)
    assert resolve(make_config(root, data__size=8)) == config == resolve(config)
    dataset = resnets.load_data(config)
    for split in dataset.train, dataset.test:
        assert isinstance(split, Examples)
        paths = [split.describe_image(index) for index in range(len(split))]
        np.testing.assert_array_equal(split.images, [pixels[path] for path in paths])
        # A model that was trained on CIFAR recognises its images in files.
        np.testing.assert_array_equal(split.image_digests, split[:].image_digests)
        assert split.labels.tolist() == ["/ship/" in path for path in paths]
    assert dataset.describe() == (
        "12 training, 2 test images, in memory at 8×8\n"
        "2 classes, with their training images: cat (6), ship (6)"
    )
    monkeypatch.setattr(image_io, "open_image", None)  # A second load decodes nothing.
    np.testing.assert_array_equal(resnets.load_data(config).train.images, dataset.train.images)


def test_both_pipelines_have_the_same_splits_and_digests(small_images):
    in_memory = load_data(small_images[0], data__validation=True, data__shape=(4, 6, 1))
    streamed = load_data(small_images[0], data__validation=True, data__size=16)
    assert in_memory.train.images.shape == (10, 4, 6, 1)
    assert "streamed and resized to 16×16" in streamed.describe()
    assert in_memory.fingerprint == streamed.fingerprint
    for name in "train", "validation", "test":
        first, second = getattr(in_memory, name), getattr(streamed, name)
        np.testing.assert_array_equal(first.image_digests, second.image_digests)
        np.testing.assert_array_equal(first.labels, second[:].labels)


def test_the_pipeline_follows_from_the_images_and_the_recipe(small_images, tmp_path, monkeypatch):
    def get_sizes(*arguments, **overrides):
        data = resolve(make_config(*arguments, **overrides)).data
        return data.shape, data.size

    root = small_images[0]
    assert get_sizes(root, "imagenet_torch") == (None, 224)
    assert get_sizes(root, data__crop="scale_aspect") == (None, 224)
    assert get_sizes(None, data__size=32, data__classes=2) == ((32, 32, 3), None)
    with pytest.raises(ConfigError, match="eval.crops=10 would have no effect"):
        get_sizes(root, data__shape=(8, 8, 3), eval__crops=10)
    save_image(
        write_classes(tmp_path, {"a": 2, "b": 2}) / "a" / "x.png", make_pixels(0, (200, 300))
    )
    assert get_sizes(tmp_path) == ((30, 40, 3), None)
    monkeypatch.setattr(data_settings, "MAX_SMALL_SIDE", 39)
    assert get_sizes(tmp_path) == (None, 224)
    monkeypatch.setattr(data_settings, "MAX_IN_MEMORY_BYTES", 1000)
    assert get_sizes(root) == (None, 8)


def test_a_replaced_image_is_loaded_again(tmp_path):
    first = load_data(write_classes(tmp_path, {"a": 2, "b": 2}))
    save_image(tmp_path / "a" / "0.png", np.full((30, 40), 255, np.uint8))
    second = load_data(tmp_path)
    assert (
        first.train.images.max() < 255 == max(second.train.images.max(), second.test.images.max())
    )


@pytest.mark.parametrize("overrides", [{}, {"data__size": 8}])
def test_a_run_that_0_5_0_streamed_keeps_its_pipeline(overrides, small_images, tmp_path):
    config = make_config(small_images[0], **overrides)
    streamed = resolve(make_config(small_images[0], data__crop="scale_aspect", **overrides))
    settings, fingerprint = (
        identity.serialize_settings(streamed),
        resnets.load_data(streamed).fingerprint,
    )
    run = RunDirectory(tmp_path)
    with run.claim(RunRecord(settings, fingerprint, "float32", ("cat", "ship")), "cpu"):
        assert resolve_for_stored_runs(config, [run]).data.shape == (8, 8, 3)
    content = json.loads(run.config.read_text())
    del content["settings"]["data"]["shape"]
    run.backup.unlink()
    run.config.write_text(json.dumps({k: v for k, v in content.items() if k != "checksum"}))
    assert resolve_for_stored_runs(config, [run]) == streamed
    config.seed = 1
    assert resolve_for_stored_runs(config, [run]).data.shape == (8, 8, 3)


def test_an_unfinished_run_of_the_earlier_finetune_recipe_is_named(small_images, tmp_path, capsys):
    config, run = make_config(small_images[0], "finetune"), RunDirectory(tmp_path)
    settings = identity.serialize_settings(resolve(config)) | {"train.optimizer": {"part": "adam"}}
    del settings["data.shape"]
    content = {"settings": unflatten(settings).to_dict(), "precision": "float32"}
    run.config.write_text(json.dumps(content | {"data_fingerprint": "0", "class_names": []}))
    resolve_for_stored_runs(config, [run])
    assert "that release's configs/finetune.py as --config" in capsys.readouterr().err


def test_a_cifar_model_is_evaluated_on_the_pixels_of_any_class_directories(small_images):
    root, pixels = small_images
    config = resolve(resnets.load_config("cifar_preact", {"data.dir": root / "test"}))
    with pytest.raises(DataError, match="For class directories, set data.name=folder"):
        build.open_dataset(config)
    dataset = build.open_dataset(config, for_evaluation=True)
    assert dataset.class_names == ("cat", "ship")
    paths = [dataset.unsplit.describe_image(index) for index in range(2)]
    expected = [Image.fromarray(pixels[path]).resize((32, 32)) for path in paths]
    np.testing.assert_array_equal(dataset.unsplit.images, expected)


def test_the_summary_escapes_class_names_and_abbreviates_a_long_list(tmp_path):
    names = ["\x1b[2J\nforged", *(f"c{index:02}" for index in range(24))]
    summary = load_data(write_classes(tmp_path, dict.fromkeys(names, 2))).describe()
    assert "25 classes, with their training images: '\\x1b[2J\\nforged' (1), c00 (1)," in summary
    assert summary.endswith("c08 (1), and 15 more (1 to 1 each)")


def test_a_process_waits_for_the_index_that_another_is_building(tmp_path, monkeypatch):
    file, is_waiting, results = tmp_path / "index.npz", threading.Event(), []
    monkeypatch.setattr(index_cache.console, "log_info", lambda _: is_waiting.set())
    waiter = threading.Thread(
        target=lambda: results.append(index_cache.load_cached(file, None, bool))
    )
    with filelock.FileLock(file.with_suffix(".lock")):
        waiter.start()
        assert is_waiting.wait(60)
        np.savez(file, index=[7])
    waiter.join(60)
    assert results == [{"index": [7]}]


def test_progress_is_logged_without_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(passes, "_LOG_INTERVAL_SECONDS", 0)
    assert list(passes.track_progress("ab", 2, "Checking", "images")) == ["a", "b"]
    assert "Checking 1 of 2 images\nChecking 2 of 2 images" in capsys.readouterr().out


def test_a_url_is_never_used_as_a_local_path(monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", "example://bucket/tfds")
    assert index_cache.get_data_root() == Path.home() / "tensorflow_datasets"
    with pytest.raises(DataError, match="TFDS_DATA_DIR=example://bucket/tfds, which is a URL"):
        load_data(None, data__name="beans")
    with pytest.raises(ConfigError, match="data.dir must be a local or mounted path"):
        make_config("example://bucket/images")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("CIFAR10", "cifar10"), ("Cifar-100", "cifar100"), ("Fashion-MNIST", "fashion_mnist")],
)
def test_a_data_name_ignores_case_and_hyphens(name, expected):
    assert make_config(None, data__name=name).data.name == expected
