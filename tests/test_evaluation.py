"""`evaluate` on each split and on other directories, its reports, and the inputs of `predict`."""

import csv
import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import resnets
from resnets.data.examples import Examples
from resnets.training import mistake_figures
from resnets.training.mistakes import MistakeReport, Predictions
from tests import reference
from tests.support import ROOT, read_file_tree

RUN = ROOT / "tests" / "run_format_1"


@pytest.fixture(scope="module")
def trained():
    return resnets.load(RUN)


@pytest.fixture(scope="module")
def dataset(trained):
    return resnets.load_data(trained.config)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_training_split_is_scored_without_augmentation_and_reported(
    trained, dataset, tmp_path, cli, monkeypatch
):
    drawn, plot = [], mistake_figures.plot_mistakes
    monkeypatch.setattr(mistake_figures, "plot_mistakes", lambda *a: drawn.extend(a) or plot(*a))
    status, out, err = cli("evaluate", RUN, "--split=train", f"--out={tmp_path}", "--format=svg")
    assert (status, err) == (0, "")
    labels, logits = dataset.train.labels, np.array(trained(dataset.train.images), float)
    predicted = logits.argmax(1)
    error = 100 * np.mean(predicted != labels)
    assert f": train error {error:.2f}% on 1,437 images." in out
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["train_loss"] == pytest.approx(reference.cross_entropy(logits, labels), 1e-5)

    rows = read_csv(tmp_path / "predictions.csv")
    columns = [[int(row[key]) for row in rows] for key in ("label", "prediction", "correct")]
    np.testing.assert_array_equal(columns, [labels, predicted, labels == predicted])
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]
    np.testing.assert_allclose([float(row["loss"]) for row in rows], losses, 1e-4)
    errors = [100 * np.mean(predicted[labels == n] != n) for n in range(10)]
    assert [float(r["error"]) for r in read_csv(tmp_path / "classes.csv")] == pytest.approx(errors)
    matrix = [list(map(int, [*row.values()][1:])) for row in read_csv(tmp_path / "confusion.csv")]
    np.testing.assert_array_equal(matrix, np.eye(10)[labels].T @ np.eye(10)[predicted])
    worst = np.argsort(np.where(predicted != labels, -losses, 0))[:24]
    np.testing.assert_array_equal(drawn[0], dataset.train.images[worst])
    for name in "classes", "confusion", "mistakes":
        assert ElementTree.parse(tmp_path / f"{name}.svg").getroot().tag.endswith("svg")

    (tmp_path / "predictions.csv").write_text("edited")
    before = read_file_tree(tmp_path)
    assert "predictions.csv exists" in cli("evaluate", RUN, f"--out={tmp_path}")[2]
    assert read_file_tree(tmp_path) == before


def test_report_keeps_class_names_as_text_and_needs_no_mistake(tmp_path, capsys):
    names, labels = ["=1+1", "$a^$\nb", "same", "same"], np.array([0, 1, 3], np.int32)
    predictions = Predictions.from_logits(np.eye(4)[labels], labels)
    report = MistakeReport(predictions, Examples(np.zeros((3, 8, 8, 1), "u1"), labels), names)
    report.write(tmp_path, {}, "title", "pdf")
    assert capsys.readouterr().err == ""
    assert (tmp_path / "mistakes.pdf").read_bytes().startswith(b"%PDF")
    rows = read_csv(tmp_path / "classes.csv")
    assert [(row["name"], row["mistakes"]) for row in rows] == [
        ("'=1+1", "0"),
        ("$a^$\\nb", "0"),
        ("same", "0"),
    ]
    assert [*read_csv(tmp_path / "confusion.csv")[0]][1:] == ["0: =1+1", "1: $a^$\\nb", "3: same"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "validation"}, "has no validation split"),
        ({"split": "val"}, "expected one of train, validation, test"),
        ({"format": "jpg"}, "expected one of png, pdf, svg"),
        ({"ema": True}, r"has no average \(train.ema\)"),
    ],
)
def test_impossible_evaluation_is_refused(options, message):
    with pytest.raises(resnets.ResnetsError, match=message):
        resnets.evaluate(RUN, **options)


def test_loaded_model_is_scored_with_its_current_weights(trained):
    assert resnets.evaluate(trained) == resnets.evaluate(RUN)
    dense = {name: 0 * array for name, array in trained.layer_variables["head/dense"].items()}
    edited = trained.replace(layer_variables={"head/dense": dense})
    assert resnets.evaluate(edited)["test_loss"] == pytest.approx(np.log(10))


def test_predict_gives_one_result_for_every_form_of_image(trained, dataset, tmp_path, monkeypatch):
    pixels = dataset.test.images[:2]
    images = [Image.fromarray(image[..., 0]) for image in pixels]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    (tmp_path / "notes.txt").write_text("not an image")
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = resnets.predict(trained, tmp_path)
    assert [row["file"] for row in expected] == [str(tmp_path / f"{n}.png") for n in range(2)]
    assert [row["classes"][0]["index"] for row in expected] == trained(pixels).argmax(1).tolist()
    arrays = pixels, pixels[..., 0], list(pixels), pixels.astype(float), pixels.repeat(3, -1)
    for form in "~", ["~/0.png", "~/1.png"], images, *arrays:
        rows = resnets.predict(trained, form)
        assert [row["classes"] for row in rows] == [row["classes"] for row in expected]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.full((8, 8), 0.5), "from 0 to 255"),
        (np.full((8, 8), np.nan), "not finite"),
        (np.zeros((2, 3, 8, 8)), r"got \(2, 3, 8, 8\)"),
        ([7], "got int"),
        (ROOT / "launch", "holds no image files"),
    ],
)
def test_predict_refuses_what_is_no_image(images, message, trained):
    with pytest.raises(resnets.ResnetsError, match=message):
        resnets.predict(trained, images)


def test_class_name_cannot_forge_a_line_of_predict(trained, tmp_path, cli, monkeypatch):
    renamed = replace(trained, class_names=tuple(f"{n}\n  99.9%  \x1b[2J" for n in range(10)))
    monkeypatch.setattr("resnets.training.trained_model.load", lambda *_: renamed)
    Image.new("L", (8, 8)).save(file := tmp_path / "a\nb.png")
    out = cli("predict", RUN, file, file, "--top=2")[1]
    assert len(out.splitlines()) == 6
    assert "\x1b" not in out
