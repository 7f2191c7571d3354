"""A damaged file never causes a wrong number to be reported. The damage is seeded."""

import contextlib
import errno
import io
import itertools
import json
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import resnets
from resnets.data import file_access, index_cache
from resnets.data.catalog import CATALOG
from resnets.data.image_io import open_image
from resnets.data.preprocessing import Normalizer
from resnets.data.readers import cifar
from resnets.errors import DataError, RunError
from resnets.interchange import weight_files
from resnets.models.variables import compute_digest
from resnets.runs import checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.runs.run_directory import RunDirectory
from tests.run_fixtures import ONE_UNIT
from tests.support import (
    assert_same_run,
    generate_corruptions,
    make_tiny_config,
    make_tiny_flags,
    read_corruptions,
    read_file_tree,
    write_classes,
)

CHECKPOINT_SETTINGS = {"train__checkpoint_every": 7, "train__keep_steps": (3,)}


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    resnets.train(
        make_tiny_config(**CHECKPOINT_SETTINGS), directory := tmp_path_factory.mktemp("reference")
    )
    return directory


@pytest.fixture
def run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


def read_report(run):
    (row,) = resnets.report(run)["rows"]
    return {name: row[name] for name in ("median", "train_loss", "parameters", "seconds")}


def read_normalizer(run):
    return {"normalizer": RunDirectory(run).read_normalizer().to_npz()}


READERS = {
    "config.json": lambda run: vars(RunDirectory(run).read_record()),
    "config.backup.json": lambda run: vars(RunDirectory(run).read_record()),
    "result.json": read_report,
    "times.json": read_report,
    "metrics.jsonl": lambda run: {row["step"]: row["train_loss"] for row in read_rows(run)},
    "preprocessing.npz": read_normalizer,
}


LOSABLE_KEYS = {
    "result.json": {"median", "train_loss", "parameters", "seconds"},
    "times.json": {"seconds"},
}


@pytest.mark.parametrize("name", READERS)
def test_a_small_file_gives_correct_values_or_none(name, run):
    expected = READERS[name](run)
    assert expected and all(value is not None for key, value in expected.items() if key != "parent")
    for content in generate_corruptions((run / name).read_bytes(), 200):
        (run / name).write_bytes(content)
        if name == "preprocessing.npz":  # This file has no fallback.
            try:
                assert READERS[name](run) == expected
            except RunError as error:
                assert name in str(error)
            continue
        actual = READERS[name](run)
        assert actual.keys() <= expected.keys()
        lost_keys = {key for key in expected if actual.get(key) != expected[key]}
        assert all(actual.get(key) is None for key in lost_keys)
        if name == "metrics.jsonl":  # A flipped newline joins two rows.
            assert len(lost_keys) <= 2 + len(expected) - content.count(b"\n")
        else:
            assert lost_keys <= LOSABLE_KEYS.get(name, set())


def test_a_run_opens_from_the_backup_of_a_deleted_config_json(run, reference_run):
    (run / "config.json").unlink()
    assert resnets.load(run).step == 30
    resnets.train(make_tiny_config(**CHECKPOINT_SETTINGS), run)
    assert (run / "config.json").read_text() == (reference_run / "config.json").read_text()


def test_a_finished_run_names_the_outputs_that_it_lacks(run, cli):
    assert cli(*make_tiny_flags(**CHECKPOINT_SETTINGS), f"--workdir={run}")[2] == ""
    outputs = {"train__keep_steps": "3,5,30", "train__record_gradients": True}
    status, _, err = cli(*make_tiny_flags(**outputs, train__log_every=2), f"--workdir={run}")
    assert status == 0
    for text in "at steps 5 (train.keep_steps)", "record_gradients", "log_every", "new --workdir":
        assert text in err


def test_no_flip_in_an_npz_files_headers_changes_its_arrays():
    """Above 4 kB, `np.load` silently reads the shape (32, 32, 3) as (32, 32, 1)."""
    original = Normalizer(np.ones((32, 32, 3), "f4"), np.float32(2)).to_npz()
    for offset, bit in itertools.product([*range(150), *range(-150, 0)], range(8)):
        changed = bytearray(original)
        changed[offset] ^= 1 << bit
        with contextlib.suppress(ValueError):
            assert Normalizer.from_npz(bytes(changed)).to_npz() == original


def test_damage_to_any_file_of_a_checkpoint_is_detected(run):
    saved = checkpoints.Checkpoints(run / "checkpoints")
    for file, original in read_file_tree(saved.path / "30").items():
        for content in generate_corruptions(original, 20 * bool(original)):
            file.write_bytes(content)
            assert saved.find_latest_valid_step() == 28 or json.loads(content) == json.loads(
                original
            )
        file.write_bytes(original)
    assert saved.find_latest_valid_step() == 30


def test_a_damaged_index_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    def load_index():
        return index_cache.load_index([__file__], lambda: np.arange(3000)).tolist()

    load_index()
    (file,) = tmp_path.rglob("*.npz")
    assert list(read_corruptions(file, 200, load_index)) == 200 * [list(range(3000))]


def test_a_damaged_export_is_read_correctly_or_refused(run, tmp_path):
    def read_export():
        actual = weight_files.read_weight_file(file)
        return (
            compute_digest(actual.tensors),
            actual.settings,
            actual.normalizer.to_npz(),
            actual.class_names,
        )

    file = Path(*resnets.export(run, "safetensors", tmp_path / "out"))
    expected = read_export()
    assert all(actual == expected for actual in read_corruptions(file, 300, read_export))


def test_training_again_repairs_the_settings_and_the_result(run, reference_run, cli):
    for name, old, new in ("config.json", ": 0.1,", ": 0.3,"), ("result.json", ": 30", ": 31"):
        (run / name).write_text((run / name).read_text().replace(old, new))
    status, _, err = cli(*make_tiny_flags(**CHECKPOINT_SETTINGS), f"--workdir={run}")
    assert status == 0
    assert err.count("config.json is damaged") == 1
    assert "result.json is damaged" in err
    assert_same_run(run, reference_run)
    assert (run / "config.json").read_text() == (reference_run / "config.json").read_text()


def test_a_newer_format_is_refused_whatever_its_checksum(run):
    content = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(content | {"format_version": 2}))
    with pytest.raises(RunError, match="newer resnets"):
        resnets.load(run)


@pytest.mark.parametrize("writer", [checkpoints, file_access])
def test_a_full_disk_loses_nothing(writer, reference_run, tmp_path, cli, monkeypatch):
    def sync_to_disk(path):
        if (tmp_path / "checkpoints" / "14").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    arguments = *make_tiny_flags(**CHECKPOINT_SETTINGS), f"--workdir={tmp_path}"
    with monkeypatch.context() as patch:
        patch.setattr(writer, "sync_to_disk", sync_to_disk)
        status, _, err = cli(*arguments)
    assert status == 1
    assert "No space left on device. Free some space" in err
    assert "Resuming at step 14" in cli(*arguments)[1]
    assert_same_run(tmp_path, reference_run)


def test_a_full_disk_under_the_events_file_ends_the_run(tmp_path, cli, monkeypatch):
    def fail_to_flush(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tensorboardX.record_writer.RecordWriter.flush", fail_to_flush)
    assert (
        "No space left on device. Free"
        in cli(*make_tiny_flags(**CHECKPOINT_SETTINGS), f"--workdir={tmp_path}")[2]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__depth": 20_000, "model__width": 64}, "This network needs .* model.depth"),
        (
            ONE_UNIT | {"data__canvas": 1024, "model__width": 8, "train__batch_size": 1400},
            "step needs .* GB",
        ),
    ],
)
def test_exceeding_the_available_memory_is_refused(settings, message, tmp_path):
    with pytest.raises(resnets.ResnetsError, match=message):
        resnets.train(make_tiny_config(**settings), tmp_path)


def test_a_test_batch_that_cannot_fit_is_refused(run, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=9**9, available=9))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    with pytest.raises(resnets.ResnetsError, match="test batch needs .* train.batch_size"):
        resnets.evaluate(run)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["png", "jpeg", "gif", "bmp", "tiff", "webp", "ppm"])
def test_a_damaged_image_is_read_or_named(image_format, tmp_path):
    open_image(write_classes(tmp_path, {"a": 1}) / "a" / "0.png").save(
        original := io.BytesIO(), image_format
    )
    for content in generate_corruptions(original.getvalue(), 200):
        try:
            assert open_image(io.BytesIO(content), name="that file").mode == "RGB"
        except DataError as error:
            assert "that file" in str(error)


def test_an_archive_that_exceeds_the_limit_when_unpacked_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(cifar, "MAX_FILE_BYTES", 2**20)
    with tarfile.open(path := tmp_path / "many.tar.gz", "w:gz") as archive:
        for index in range(3):
            member = tarfile.TarInfo(f"../{index}")
            member.size = 2**19
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    with pytest.raises(DataError, match="exceeds the limit"):
        cifar.read_splits([path], CATALOG["cifar10"])
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(bytes(2**20 + 1))  # `tarfile` would read zeros to their end, as padding.
    with pytest.raises(DataError, match="exceeds the limit"):
        cifar.read_splits([path], CATALOG["cifar10"])
