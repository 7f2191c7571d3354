"""The runs that ship with the package."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import resnets
from resnets.config import identity
from resnets.config.resolver import resolve
from resnets.config.shipped import PRETRAINED
from resnets.runs.run_directory import RunDirectory
from tests import reference
from tests.support import (
    ROOT,
    make_random_images,
    make_random_model,
    make_tiny_config,
    read_file_tree,
)


@pytest.mark.parametrize("name", ["resnet20", "preact110"])
def test_a_shipped_run_is_its_recipes_experiment(name):
    study = resnets.load_study("depths")
    config = study.make_config(study.rows[0])
    if name == "preact110":
        config = resnets.load_config("cifar_preact")
    settings = identity.serialize_settings(resolve(config))
    record = RunDirectory(PRETRAINED / name).read_record()
    expected = identity.build_identity(settings, record.data_fingerprint, None)
    assert record.identity == expected
    assert record.settings["data.dir"] is None
    assert resnets.load(name).step == record.settings["train.steps"] == 64_000


def test_shipped_runs_store_no_command_line():
    paths = [*PRETRAINED.rglob("config*.json"), *(ROOT / "results").rglob("config*.json")]
    assert paths
    assert [path for path in paths if json.loads(path.read_text()).get("command")] == []


# He et al. 2016a, Table 6, and 2016b, Table 2.
@pytest.mark.parametrize(("name", "published"), [("resnet20", 8.75), ("preact110", 6.37)])
def test_a_shipped_run_scores_what_its_log_and_the_docs_say(name, published, cifar10_dir):
    error = resnets.evaluate(name, {"data.dir": cifar10_dir})["test_error"]
    logged = resnets.load(name).history[-1]["test_error"]
    assert error == pytest.approx(logged, abs=0.03)
    assert error == pytest.approx(published, abs=0.5)
    for page in "README.md", "docs/results.md":
        assert f"**{logged:.2f}" in (ROOT / page).read_text()


def test_resnet20_works_by_name_without_its_data(tmp_path, cli):
    before = read_file_tree(PRETRAINED)
    pixels = (128 + 30 * make_random_images(2, (32, 32, 3))).astype(np.uint8)
    Image.fromarray(pixels[0]).save(file := tmp_path / "noise.png")
    (row,) = json.loads(cli("predict", "resnet20", file, "--json")[1])
    assert resnets.saliency("resnet20", file).target.startswith(row["classes"][0]["name"])
    assert len(resnets.gradient_flow("resnet20", images=(pixels, [0, 1]))["units"]) == 9
    config = resnets.load_config("cifar_resnet", {"train.init_from": "resnet20"})
    assert resolve(config).train.init_from == str(PRETRAINED / "resnet20")
    assert read_file_tree(PRETRAINED) == before


def test_a_users_directory_of_that_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_random_model(make_tiny_config()).save("resnet20")
    assert resnets.load("resnet20").config.data.name == "digits"


def test_resnet20_scores_class_directories_of_some_classes_without_its_training_images(
    cifar10_dir, tmp_path, cli
):
    dataset = resnets.load_data(resnets.load_config("resnet20", {"data.dir": cifar10_dir}))
    cats, ships = (dataset.test[np.flatnonzero(dataset.test.labels == n)[:4]] for n in (3, 8))
    leaked = dataset.train.images[np.argmax(dataset.train.labels == 3)]
    for name, images in ("cat", [*cats.images, leaked]), ("ship", ships.images):
        (directory := tmp_path / "images" / name).mkdir(parents=True)
        for index, pixels in enumerate(images):
            Image.fromarray(pixels).save(directory / f"{index}.png")
    logits = np.array(resnets.load("resnet20")(np.concatenate([cats.images, ships.images])))
    labels = np.repeat([3, 8], 4)
    for count in 8, 4:
        status, out, err = cli(
            "evaluate", "resnet20", f"--config.data.dir={directory.parent}", "--json"
        )
        assert status == 0
        assert f"was trained on 1 of the {count + 1} test images" in err
        expected = reference.cross_entropy(logits[:count], labels[:count])
        assert json.loads(out)["test_loss"] == pytest.approx(expected, 1e-3)
        shutil.rmtree(directory, ignore_errors=True)  # One class remains.
