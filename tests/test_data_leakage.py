"""No training image is scored, and each image is scored against the output for its class."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import resnets
from resnets.data.class_matching import match_classes
from resnets.data.readers import imagenet_archives
from resnets.errors import ConfigError, DataError, ResnetsError, RunError
from resnets.training import assembly, devices, memory
from resnets.training.evaluate_run import load_evaluation_data
from resnets.training.training_images import DIGESTS_FILE
from tests.support import to_dotted_names, write_classes

CLASS_SIZES = {"cat": 20, "ship": 20}
SETTINGS = {"data.name": "folder", "data.size": 8, "model.stages": (1,), "model.width": 0.125}
SETTINGS |= {"train.steps": 1, "train.batch_size": 4}


def make_config(data_directory, **overrides):
    settings = SETTINGS | {"data.dir": data_directory} | to_dotted_names(overrides)
    return resnets.load_config("quickstart", settings)


def get_scored_digests(run, data_directory):
    return set(
        load_evaluation_data(resnets.load(run), {"data.dir": data_directory})[1].test.image_digests
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Returns a directory with no splits, a run trained on it, and its data set."""
    root = tmp_path_factory.mktemp("original")
    images = write_classes(root / "[2027] photos", CLASS_SIZES)
    resnets.train(make_config(images), root / "run")
    return images, root / "run", resnets.load_data(make_config(images))


@pytest.fixture
def images(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "images")


def add_image(directory):
    write_classes(directory / "cat", {"new": 1}, seed=1)


def test_only_unseen_images_of_a_changed_directory_are_scored(original, images):
    _, run, dataset = original
    test_digests = set(dataset.test.image_digests)
    assert get_scored_digests(run, images) == test_digests
    add_image(images)
    training_files = [images / "/".join(p.split("/")[-2:]) for p in dataset.train.source.paths]
    training_files[0].unlink()
    training_files[1].rename(images / "ship" / "moved.png")
    shutil.copy(training_files[2], images / "cat" / "copy.png")
    assert get_scored_digests(run, images) > test_digests
    assert resnets.evaluate(run, {"data.dir": images})["test_examples"] == len(test_digests) + 1


def test_training_images_moved_to_a_test_split_are_not_scored(original, images):
    _, run, dataset = original
    root = write_classes(images.parent / "split" / "train", CLASS_SIZES, seed=1).parent
    images.rename(root / "test")
    assert get_scored_digests(run, root) == set(dataset.test.image_digests)
    for path in dataset.test.source.paths:
        (root / "test" / "/".join(path.split("/")[-2:])).unlink()
    with pytest.raises(DataError, match="was trained on all 36 test images"):
        get_scored_digests(run, root)


def test_a_run_without_stored_digests_uses_its_original_data(original, images, tmp_path):
    original_images, run, dataset = original
    run = shutil.copytree(run, tmp_path / "run")
    (run / DIGESTS_FILE).unlink()
    add_image(images)
    assert len(get_scored_digests(run, images)) == len(dataset.test) + 1
    moved = original_images.rename(tmp_path / "moved")
    try:
        with pytest.raises(RunError, match="Cannot exclude training images"):
            get_scored_digests(run, images)
        assert get_scored_digests(run, moved) == set(dataset.test.image_digests)
        resnets.train(make_config(moved), run)
    finally:
        moved.rename(original_images)
    assert (run / DIGESTS_FILE).read_bytes() == (original[1] / DIGESTS_FILE).read_bytes()


def test_a_fine_tuned_run_is_not_scored_on_its_parents_training_images(original, images, tmp_path):
    root = write_classes(tmp_path / "split" / "train", CLASS_SIZES, seed=1).parent
    images.rename(root / "test")
    parent = shutil.copytree(original[1], tmp_path / "parent")
    result = resnets.train(make_config(root, train__init_from=parent), tmp_path / "child")
    assert result["test_examples"] == 4
    shutil.rmtree(parent)
    assert get_scored_digests(tmp_path / "child", root) == set(original[2].test.image_digests)


def test_a_reimported_run_is_not_scored_on_its_training_images(original, tmp_path):
    images, run, dataset = original
    (file,) = resnets.export(run, "safetensors", tmp_path / "out")
    resnets.import_weights(file, make_config(images), tmp_path / "run")
    assert get_scored_digests(tmp_path / "run", images) == set(dataset.test.image_digests)


def test_copies_across_splits_are_named_and_not_scored(tmp_path, capsys):
    for seed, split in enumerate(["train", "val", "test"]):
        write_classes(tmp_path / split, {"a": 3, "b": 3}, seed)
    clean = resnets.load_data(make_config(tmp_path, data__validation=True))
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "test/b/copy.png")
    shutil.copy(tmp_path / "train/a/1.png", tmp_path / "val/a/copy.png")
    shutil.copy(tmp_path / "test/a/2.png", tmp_path / "val/a/test copy.png")
    dataset = resnets.load_data(make_config(tmp_path, data__validation=True))
    for split in "train", "validation", "test":
        actual, expected = getattr(dataset, split)[:], getattr(clean, split)[:]
        np.testing.assert_array_equal(actual.images, expected.images)
        np.testing.assert_array_equal(actual.labels, expected.labels)
    warnings = capsys.readouterr().err
    assert "1 of 7 test images are also in the train split" in warnings
    assert f"test {tmp_path}/test/b/copy.png = train {tmp_path}/train/a/0.png" in warnings


def test_a_test_split_made_only_of_copies_is_excluded_from_training(tmp_path):
    write_classes(tmp_path / "train", {"a": 5, "b": 5})
    write_classes(tmp_path / "test", {"a": 2})
    dataset = resnets.load_data(make_config(tmp_path))
    assert (len(dataset.train), len(dataset.test)) == (8, 2)
    assert not {*dataset.train.image_digests} & {*dataset.test.image_digests}


def test_copies_within_an_unsplit_directory_end_up_in_one_split(images):
    for file in list(images.rglob("*.png")):
        for suffix in "ab":
            shutil.copy(file, file.with_stem(file.stem + suffix))
    (images / "cat" / "0a.png").unlink()
    dataset = resnets.load_data(make_config(images, data__validation=True))
    digests = [set(s.image_digests) for s in (dataset.train, dataset.validation, dataset.test)]
    assert all(digests)
    assert sum(map(len, digests)) == len(set.union(*digests)) == 40


def test_renaming_a_class_directory_keeps_its_labels(original, images):
    _, run, dataset = original
    (images / "ship").rename(images / "Ship")
    test = load_evaluation_data(resnets.load(run), {"data.dir": images})[1].test
    np.testing.assert_array_equal(test.image_digests, dataset.test.image_digests)
    np.testing.assert_array_equal(test[:].labels, dataset.test[:].labels)


def test_imported_weights_take_class_names_from_the_data_directory(original, images, tmp_path):
    (file,) = resnets.export(original[1], "safetensors", tmp_path)
    save_file(load_file(file), file)
    resnets.import_weights(file, make_config(images), tmp_path / "run")
    assert resnets.load(tmp_path / "run").class_names == ("cat", "ship")
    (images / "ship").rename(images / "boat")
    with pytest.raises(DataError, match="'boat' matches none.*--class-names"):
        resnets.evaluate(tmp_path / "run")


@pytest.mark.parametrize("pattern", ["{index}", "{index:03}", "{synset}_x", "{name}"])
def test_imagenet_directories_match_by_index_synset_or_name(pattern):
    model_names, synsets = imagenet_archives.get_class_names(), imagenet_archives.read_synsets()
    indices = {
        pattern.format(index=index, synset=synset, name=name.upper().replace(" ", "_")): index
        for index, (synset, name) in enumerate(zip(synsets, model_names, strict=True))
    }
    data_names = sorted(indices)
    labels = match_classes(data_names, model_names, is_imported=True, has_label_order=False)
    assert labels.tolist() == [indices[name] for name in data_names]


@pytest.mark.parametrize(
    ("data_names", "is_imported", "has_label_order", "expected"),
    [
        (["Ship", "cat"], True, False, [1, 0]),
        (["ship", "cat"], True, True, [1, 0]),
        (["chat", "navire"], True, True, [0, 1]),
        (["chat", "navire"], True, False, "'chat' matches none"),
        (["chat", "navire"], False, True, "'chat' matches none"),
        (["boat", "cat"], True, True, "'boat' matches none"),
        (["0", "1"], False, False, "'0' matches none"),
        (["1", "2"], True, False, "'1' matches none"),
        (["Cat", "cat"], True, False, "both match"),
    ],
)
def test_classes_are_matched_or_refused(data_names, is_imported, has_label_order, expected):
    arguments = data_names, ["cat", "ship"], is_imported, has_label_order
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            match_classes(*arguments)
    else:
        assert match_classes(*arguments).tolist() == expected


def test_predict_refuses_batch_statistics(original):
    with pytest.raises(ConfigError, match="does not support eval.bn_statistics=batch"):
        resnets.predict(original[1], original[0] / "cat/0.png", 1, {"eval.bn_statistics": "batch"})


def test_a_test_batch_is_capped_and_checked_before_it_is_read(original, monkeypatch):
    overrides = {"train.batch_size": 65_536, "eval.size": 1024}
    trained, dataset = load_evaluation_data(resnets.load(original[1]), overrides)
    arguments = trained.config, dataset.test, devices.make_mesh()
    ((pixels, _, mask),) = assembly.iterate_masked_batches(*arguments)
    assert pixels.shape == (4, 1024, 1024, 3)
    assert mask.all()

    def reject_allocation(byte_count, *_):
        assert byte_count >= pixels.nbytes
        raise ResnetsError("out of memory")

    monkeypatch.setattr(memory, "require_memory", reject_allocation)
    monkeypatch.delattr(type(dataset.test), "iterate_test_batches")
    with pytest.raises(ResnetsError, match="out of memory"):
        next(assembly.iterate_masked_batches(*arguments))
