"""Every format of CIFAR. Most tests use a synthetic CIFAR of 100 + 20 images."""

import dataclasses
import functools
import hashlib
import http.server
import io
import os
import pickle
import tarfile
import threading

import numpy as np
import pyarrow
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from pyarrow import parquet
from tensorflow_datasets.proto import tf_example_pb2

from resnets.data import cache, catalog, examples
from resnets.data.dataset import load_dataset
from resnets.data.examples import Examples
from resnets.data.readers import hugging_face
from resnets.errors import DataError
from resnets.training.training_images import exclude_training_images
from tests.support import (
    read_corruptions,
    read_file_tree,
    start_command,
    wait_for_success,
    write_tfds,
)

SIZES = {"train": 100, "test": 20}


@pytest.fixture
def small_cifar(monkeypatch, tmp_path):
    """Shrinks both CIFARs, and declares the synthetic images to be CIFAR-10."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    for name in "cifar10", "cifar100":
        monkeypatch.setitem(
            catalog.CATALOG, name, dataclasses.replace(catalog.CATALOG[name], sizes=SIZES)
        )
    rng = np.random.default_rng(0)
    splits = {
        name: Examples(rng.integers(256, size=(n, 32, 32, 3), dtype=np.uint8), np.arange(n) % 10)
        for name, n in SIZES.items()
    }
    monkeypatch.setattr(examples, "_CIFAR10_FINGERPRINT", examples.compute_fingerprint(splits))
    return splits


def write_official(parent, splits, name="cifar10", python=False, protocol=2):
    is_cifar10 = name == "cifar10"
    if is_cifar10:
        directory = parent / ("cifar-10-batches-py" if python else "cifar-10-batches-bin")
    else:
        directory = parent / ("cifar-100-python" if python else "cifar-100-binary")
    directory.mkdir(parents=True)
    batches = dict(splits)
    if is_cifar10:
        batches = {f"data_batch_{n + 1}": splits["train"][20 * n : 20 * n + 20] for n in range(5)}
        batches["test_batch"] = splits["test"]
    for stem, batch in batches.items():
        planes = batch.images.transpose(0, 3, 1, 2).reshape(len(batch), -1)
        if python:
            content = {
                b"data": planes,
                b"labels" if is_cifar10 else b"fine_labels": batch.labels.tolist(),
            }
            (directory / stem).write_bytes(pickle.dumps(content, protocol))
        else:
            labels = [batch.labels] if is_cifar10 else [np.full(len(batch), 19), batch.labels]
            records = np.column_stack([*labels, planes]).astype(np.uint8)
            (directory / f"{stem}.bin").write_bytes(records.tobytes())
    return directory


def write_archive(directory, path):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        archive.add(directory, directory.name)
    return path


def encode_png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def write_parquet(directory, splits, label_column="label"):
    directory.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        images = [{"bytes": encode_png(image), "path": None} for image in split.images]
        table = pyarrow.table({"img": images, label_column: split.labels})
        parquet.write_table(table, directory / f"{name}-00000-of-00001.parquet")
    return directory


def write_stock_tfds(root, splits):
    """Writes cifar10 as TFDS does with TensorFlow: shuffled TFRecords of PNGs with ids."""
    records = {name: [[]] for name in splits}
    for name, split in splits.items():
        for index in np.random.default_rng(0).permutation(len(split)):
            example = tf_example_pb2.Example()
            fields = example.features.feature
            fields["id"].bytes_list.value.append(f"{name}_{index:05}".encode())
            fields["image"].bytes_list.value.append(encode_png(split.images[index]))
            fields["label"].int64_list.value.append(split.labels[index])
            records[name][0].append(example.SerializeToString())
    features = {
        "id": tfds.features.Text(),
        "image": tfds.features.Image(shape=(32, 32, 3)),
        "label": tfds.features.ClassLabel(num_classes=10),
    }
    return write_tfds(root, "cifar10", features, records, "tfrecord")


def assert_same_examples(actual, expected):
    np.testing.assert_array_equal(actual.images, expected.images)
    np.testing.assert_array_equal(actual.labels, expected.labels)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_every_format_gives_the_same_examples_in_the_same_order(name, small_cifar, tmp_path):
    binary = write_official(tmp_path / "bin é", small_cifar, name)
    python = write_official(tmp_path / "py", small_cifar, name, python=True)
    archive = write_archive(python, tmp_path / "gz" / f"cifar-{name[5:]}-python.tar.gz")
    before = read_file_tree(binary)
    first = load_dataset(name, str(binary), validation=True)
    assert read_file_tree(binary) == before
    label_column = "label" if name == "cifar10" else "fine_label"
    hub_copy = write_parquet(tmp_path / "hub" / "plain_text", small_cifar, label_column)
    paths = [binary.parent, python, python.parent, archive, archive.parent, first.directory]
    paths += [write_archive(binary, tmp_path / "renamed.tgz"), tmp_path / "tfds"]
    paths += [write_official(tmp_path / "resaved", small_cifar, name, python=True, protocol=5)]
    paths += [hub_copy, hub_copy.parent]
    if name == "cifar10":
        stock = write_stock_tfds(tmp_path / "stock", small_cifar)
        paths += [stock, stock.parent, stock.parent.parent]

    assert_same_examples(first.test, small_cifar["test"])
    assert (len(first.train), len(first.validation)) == (90, 10)
    assert {*first.train.digests, *first.validation.digests} == {*small_cifar["train"].digests}
    for path in paths:
        dataset = load_dataset(name, str(path), validation=True)
        for split in "train", "validation", "test":
            assert_same_examples(getattr(dataset, split), getattr(first, split))


def test_a_download_that_release_0_5_0_cached_is_reused(small_cifar, tmp_path):
    records = {name: [[]] for name in small_cifar}
    for name, split in small_cifar.items():
        for image, label in zip(split.images, split.labels, strict=True):
            example = tf_example_pb2.Example()
            example.features.feature["image"].bytes_list.value.append(image.tobytes())
            example.features.feature["label"].int64_list.value.append(label)
            records[name][0].append(example.SerializeToString())
    features = {
        "image": tfds.features.Tensor(shape=(32, 32, 3), dtype=np.uint8, encoding="bytes"),
        "label": tfds.features.ClassLabel(num_classes=10),
    }
    directory = write_tfds(tmp_path / "tfds", "resnets_cifar10", features, records, "array_record")
    (directory.parent / "default").mkdir()
    directory.rename(directory.parent / "default" / "1.0.0")
    assert_same_examples(load_dataset("cifar10").test, small_cifar["test"])


@pytest.mark.parametrize("data_format", ["binary", "python", "archive", "tfrecord"])
def test_a_truncated_file_is_named_even_after_it_was_cached(
    data_format, small_cifar, tmp_path, cli
):
    source = write_official(tmp_path, small_cifar, python=data_format == "python")
    damaged_file = sorted(source.iterdir())[2]
    if data_format == "archive":
        source = damaged_file = write_archive(source, tmp_path / "cifar-10-binary.tar.gz")
    if data_format == "tfrecord":
        source = write_stock_tfds(tmp_path, small_cifar)
        damaged_file = next(source.glob("*train.tfrecord*"))
    command = ["prepare", "--config=cifar_preact", "--config.train.batch_size=10"]
    command.append(f"--config.data.dir={source}")
    assert cli(*command)[0] == 0
    damaged_file.write_bytes(damaged_file.read_bytes()[:-3073])
    status, _, err = cli(*command)
    assert status == 1
    assert f"{damaged_file} is truncated" in err


@pytest.mark.parametrize("data_format", ["binary", "python", "archive", "tfrecord", "parquet"])
def test_damaged_cifar_is_refused_or_known_not_to_be_official(data_format, small_cifar, tmp_path):
    info = catalog.CATALOG["cifar10"]
    source = write_official(tmp_path, small_cifar, python=data_format == "python")
    if data_format == "archive":
        source = write_archive(source, tmp_path / "cifar-10-binary.tar.gz")
    if data_format == "tfrecord":
        source = write_stock_tfds(tmp_path, small_cifar)
    if data_format == "parquet":
        source = write_parquet(tmp_path / "hub", small_cifar)

    def read_splits():
        _, read_source = cache.find_source(info, str(source))
        return read_source()

    damaged_file = source if source.is_file() else next(source.glob("*test*"))
    for splits in read_corruptions(
        damaged_file, 200 if data_format == "python" else 40, read_splits
    ):
        is_unchanged = all(
            (splits[name].digests == small_cifar[name].digests).all() for name in SIZES
        )
        assert examples.is_official(splits, info) == is_unchanged
        assert is_unchanged or data_format in ("binary", "python", "parquet")  # No checksums.


def test_a_pickle_never_runs_code(small_cifar, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = write_official(tmp_path, small_cifar, python=True)
    (source / "test_batch").write_bytes(pickle.dumps({b"data": CreatesDirectory()}))
    with pytest.raises(DataError, match=r"test_batch .*references \w+.mkdir"):
        load_dataset("cifar10", str(source))
    assert not (tmp_path / "ran").exists()


def test_altered_data_gives_a_warning(small_cifar, tmp_path, capsys):
    small_cifar["train"].labels[0] = 5
    assert not load_dataset("cifar10", str(write_official(tmp_path, small_cifar))).is_official
    assert "other pixels or labels" in capsys.readouterr().err


def test_cifar100_with_any_labels_swapped_is_not_official(small_cifar, tmp_path, monkeypatch):
    directory = write_official(tmp_path, small_cifar, "cifar100")
    coarse_labels = np.array([4, 1, 14, 8, 0, 6, 7, 7, 18, 3])  # Of apple to bottle.
    for name in SIZES:
        records = np.fromfile(directory / f"{name}.bin", np.uint8).reshape(-1, 3074)
        records[:, 0] = coarse_labels[records[:, 1]]
        monkeypatch.setitem(examples._CIFAR100_SHA1, name, hashlib.sha1(records).hexdigest())
    assert load_dataset("cifar100", str(directory)).is_official
    small_cifar["train"].labels[:2] = 1, 0
    directory = write_official(tmp_path / "swapped", small_cifar, "cifar100")
    assert not load_dataset("cifar100", str(directory)).is_official


def test_only_an_official_test_split_keeps_copies_of_training_images(
    small_cifar, tmp_path, monkeypatch
):
    small_cifar["test"].images[3] = small_cifar["train"].images[0]
    directory = str(write_official(tmp_path, small_cifar))
    unofficial = load_dataset("cifar10", directory)
    assert len(unofficial.test) == 19
    monkeypatch.setattr(examples, "_CIFAR10_FINGERPRINT", unofficial.fingerprint)
    dataset = load_dataset("cifar10", directory)
    assert len(exclude_training_images(dataset, dataset.train.image_digests, "run").test) == 20
    assert len(exclude_training_images(dataset, dataset.test.image_digests[:2], "run").test) == 18


def test_a_damaged_cache_is_rebuilt(small_cifar, tmp_path, capsys):
    source = str(write_official(tmp_path, small_cifar))
    (file,) = load_dataset("cifar10", source).directory.glob("*.npz")
    file.write_bytes(file.read_bytes()[:5000])
    assert_same_examples(load_dataset("cifar10", source).test, small_cifar["test"])
    assert "Preparing cifar10 again" in capsys.readouterr().err


@pytest.fixture(autouse=True)
def isolate_hub_client(monkeypatch):
    """Overrides what the client read from the environment when it was imported."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(hugging_face, "RETRY_DELAYS_SECONDS", (0, 0))
    # Telemetry would contact the endpoint of that time, which need not be the local server.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Yields a function that serves splits on loopback, with Hugging Face's paths and headers."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("X-Repo-Commit", 40 * "0")
            self.send_header("ETag", '"0"')
            super().end_headers()

        def log_request(self, *_):
            if self.command == "GET":
                requests.append(self.path)

    def publish_splits(splits, path="cifar10/resolve/main/plain_text", label="label"):
        directory = tmp_path / "hub" / "datasets" / "uoft-cs" / path
        return write_parquet(directory, splits, label), requests

    handler = functools.partial(Handler, directory=tmp_path / "hub")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield publish_splits
        server.shutdown()


def test_cifar10_downloads_once_and_splits_like_a_local_copy(small_cifar, hub, tmp_path):
    _, requests = hub({"train": small_cifar["train"][::-1], "test": small_cifar["test"]})
    local = load_dataset("cifar10", str(write_official(tmp_path, small_cifar)), validation=True)
    for _ in range(2):
        assert_same_examples(load_dataset("cifar10", validation=True).validation, local.validation)
    assert len(requests) == 2


def test_cifar100_downloads_with_its_fine_labels(small_cifar, hub, monkeypatch):
    splits = {name: Examples(small_cifar["train"].images, np.arange(100)) for name in SIZES}
    info = dataclasses.replace(catalog.CATALOG["cifar100"], sizes={"train": 100, "test": 100})
    monkeypatch.setitem(catalog.CATALOG, "cifar100", info)
    hub(splits, "cifar100/resolve/main/cifar100", "fine_label")
    with pytest.raises(DataError, match="does not contain the official cifar100"):
        load_dataset("cifar100")
    monkeypatch.setattr(examples, "_CIFAR100_CHANNEL_MEANS", splits["train"].images.mean((0, 1, 2)))
    assert_same_examples(load_dataset("cifar100").test, splits["test"])
    assert info.class_names == tuple(sorted(set(info.class_names)))
    assert info.class_names[::33] == ("apple", "forest", "raccoon", "worm")


def test_a_bad_download_is_rejected_and_not_cached(small_cifar, hub):
    directory, _ = hub(small_cifar)
    file = directory / "test-00000-of-00001.parquet"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(DataError, match="Cannot download uoft-cs/cifar10 .*Parquet"):
        load_dataset("cifar10")
    hub(
        {
            "train": small_cifar["train"],
            "test": Examples(small_cifar["test"].images, np.zeros(20, int)),
        }
    )
    with pytest.raises(DataError, match="does not contain the official cifar10"):
        load_dataset("cifar10")
    hub(small_cifar)
    assert load_dataset("cifar10").is_official


def test_a_download_is_retried(small_cifar, hub, monkeypatch, capsys):
    file = hub(small_cifar)[0] / "test-00000-of-00001.parquet"
    moved = file.rename(file.with_name("unavailable"))
    monkeypatch.setattr(hugging_face, "sleep", lambda _: moved.rename(file))
    assert load_dataset("cifar10").is_official
    assert capsys.readouterr().err.count("Retrying") == 1


def test_a_failed_download_names_the_alternatives(tmp_path, cli):
    status, _, err = cli("--config=cifar_preact", f"--workdir={tmp_path / 'run'}")
    assert status == 1
    assert "Cannot download uoft-cs/cifar10" in err
    assert "--config.data.dir=" in err
    assert "--config=quickstart" in err
    assert not (tmp_path / "run").exists()


def test_two_processes_prepare_real_cifar10_concurrently(cifar10_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    command = "prepare", "--config=cifar_preact", f"--config.data.dir={cifar10_dir}"
    outputs = [wait_for_success(process) for process in [start_command(*command) for _ in range(2)]]
    assert sum("Preparing" in output for output in outputs) == 1
    dataset = load_dataset("cifar10", str(cifar10_dir), validation=True)
    assert dataset.is_official
    sizes = len(dataset.train), len(dataset.validation), len(dataset.test)
    assert sizes == (45_000, 5000, 10_000)
    assert dataset.test.labels[:5].tolist() == [3, 8, 8, 0, 6]
