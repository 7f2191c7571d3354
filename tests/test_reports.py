"""Reports, on run directories whose results are written by the tests."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import resnets
from resnets import plotting
from resnets.config import naming
from resnets.config.resolver import resolve
from resnets.config.schema import SETTINGS
from resnets.runs import json_io
from resnets.studies.summaries import compute_pelu_errors
from tests.stored_runs import write_run, write_study
from tests.support import ROOT, TIMEOUT_SECONDS, read_file_tree


def test_statistics_agree_with_scipy(tmp_path):
    base, other = [6.0, 6.5, 7.5, 6.25, 6.75], [9.0, 7.0, 8.5]
    some, most = [5.0, None, 9.0, None, 6.0], [5.0, None, None]
    write_study(tmp_path, {"base": base, "other": other, "some": some, "most": most, "none": []})
    report = resnets.report(tmp_path)
    first, second, third, fourth, _ = report["rows"]
    assert (first["median"], first["train_loss"], first["seconds"]) == (6.5, 0.065, 65)
    assert (first["mean"], first["std"]) == pytest.approx((np.mean(base), np.std(base, ddof=1)))
    welch = stats.ttest_ind(other, base, equal_var=False).confidence_interval(0.95)
    assert second["interval"] == pytest.approx(list(welch))
    assert second["difference"] == pytest.approx(np.mean(other) - np.mean(base))
    assert (third["median"], third["difference"], fourth["median"]) == (9.0, None, None)
    lines = {line.split()[0]: line for line in report.table().splitlines() if line}
    assert lines["some"].endswith("3/5 done, 2/5 diverged")
    assert lines["most"].split()[1] == "diverged"
    assert lines["none"].split() == ["none", "not", "run"]


def test_pelu_errors_come_from_the_median_curve():
    errors = np.random.default_rng(0).uniform(5, 9, (5, 12))
    logs = [[{"epoch": 0.998 * n, "test_error": e} for n, e in enumerate(run, 1)] for run in errors]
    curve = np.median(errors, 0)
    assert compute_pelu_errors(logs) == pytest.approx((curve[-5:].mean(), curve.min()))
    assert compute_pelu_errors([logs[0][:-1], *logs[1:]]) is None
    assert compute_pelu_errors([log[1::2] for log in logs]) is None


def test_plain_directory_pools_only_seeds(tmp_path, cli):
    write_run(tmp_path / "a", 4.0)
    write_run(tmp_path / "deep" / "b", 6.0, seed=1, **{"train.log_every": 3})
    write_run(tmp_path / "c", 7.0, **{"model.depth": 8})
    write_run(tmp_path / "d", 8.0, "bfloat16", seed=2)
    shutil.copytree(tmp_path / "a", tmp_path / "a copy")
    (tmp_path / "config.json").write_text('{"foreign": 1}')
    status, out, err = cli("report", tmp_path, "--json")
    assert status == 0
    assert {row["name"]: row["mean"] for row in json.loads(out)["rows"]} == {
        "depth 14, precision float32": 5.0,
        "depth 8, precision float32": 7.0,
        "depth 14, precision bfloat16": 8.0,
    }
    assert "counts once" in err
    assert "another program's" in err


def test_row_splits_if_its_seeds_differ_in_precision(tmp_path):
    write_study(tmp_path, {"row": [4.0]})
    (row_directory,) = tmp_path.glob("row-*")
    write_run(row_directory / "seed1", 9.0, "bfloat16", seed=1, **{"train.steps": 1})
    rows = resnets.report(tmp_path)["rows"]
    assert [(row["name"], row["mean"]) for row in rows] == [
        ("row", 4.0),
        ("row (precision bfloat16)", 9.0),
    ]


def test_row_name_is_escaped_in_every_format(tmp_path):
    name = r'=1+1|<b>_a_ "5%", $\input{x}&[y](z) ../'
    write_study(tmp_path, {name: [4.0], "[second]": [5.0]})
    assert name in resnets.report(tmp_path, tmp_path).table()
    with (tmp_path / "report.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["name"], first["seed0"], second["difference"]) == (f"'{name}", "4.0", "1.0")
    markdown = r'| =1+1\|&lt;b&gt;\_a\_ "5%", \$\\input{x}&amp;\[y\](z) ../ |'
    assert markdown in (tmp_path / "report.md").read_text()
    latex = (tmp_path / "report.tex").read_text()
    assert r"$\$$\textbackslash{}input\{x\}\&{[}y](z) ../ & 4.00" in latex
    assert "\n{[}second] &" in latex
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_numeric_and_unprintable_names_stay_text(tmp_path):
    write_study(tmp_path, {"1e3": [4.0], "007": [5.0]})
    report = resnets.report(tmp_path)
    for text in report.table(), report.markdown(), report.latex():
        assert re.findall(r"^[| ]*(1e3|007) ", text, re.MULTILINE) == ["1e3", "007"]
    report["rows"][1]["name"] = "\x1b[2J\nnext"
    for text in report.table(), report.markdown(), report.latex(), report.csv():
        assert "\x1b" not in text
        assert "\nnext" not in text


def test_wide_characters_keep_the_columns_aligned(tmp_path):
    write_study(tmp_path, {"残差网络": [4.0], "residual": [5.0]})
    first, second = resnets.report(tmp_path).table().splitlines()[3:5]
    assert first.index("4.00") + 4 == second.index("5.00")


def test_empty_directory_is_rejected(tmp_path, cli):
    status, _, err = cli("report", tmp_path)
    assert status == 1
    assert "contains no study and no runs" in err
    assert not list(tmp_path.iterdir())


def test_results_page_matches_the_stored_runs():
    page = (ROOT / "docs" / "results.md").read_text()
    rows = resnets.report(ROOT / "results" / "reduced")["rows"]
    assert len(rows) == 16
    for row in rows:
        measured = "not run" if row["median"] is None else f"{row['median']:.2f}"
        assert (
            f"| {measured} |" in page
            if "14" in row["name"]
            else f"| {row['name']} | {measured}" in page
        )


def get_row_names(directory):
    return [row["name"] for row in resnets.report(directory)["rows"]]


def test_no_difference_is_computed_across_data_sets(tmp_path):
    names = "quickstart", "cifar_pelu", "cifar_all_cnn", "cifar_pelu"
    for index, name in enumerate(names):
        config = resolve(resnets.load_config(name, {"train.learning_rate": index / 10}))
        write_run(tmp_path / str(index), 5.0 + index, config=config, data=config.data.name)
    report = resnets.report(tmp_path)
    assert [row["difference"] for row in report["rows"]] == [None, None, 1, 2]
    for index, (name, row) in enumerate(zip(names, report["rows"], strict=True)):
        phrases = row["name"].split(", ")
        assert phrases[0] == name
        assert f"learning_rate {index / 10}" in phrases
        assert all(phrase in report.table() for phrase in phrases)


def make_scaled_shortcut(factor):
    class Scaled(resnets.Shortcut):
        def __call__(self, skip, branch, unit):
            return factor * skip + branch

    return Scaled()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"train.learning_rate": 0.02}, "learning_rate 0.02"),
        ({}, {"data.resize": 16}, "resize 16"),
        ({}, {"eval.bn_statistics": "batch"}, "bn_statistics batch"),
        ({}, {"precision": "bfloat16"}, "precision bfloat16"),
        ({}, {"data": "0123456789"}, "data digits #01234567"),
        (
            {"parent": {"source": "/gone/base", "step": 5, "digest": "aaaaaaaaaa"}},
            {"parent": {"source": "/gone/base", "step": 5, "digest": "bbbbbbbbbb"}},
            "parent base at step 5 (805 or more steps in total) #bbbbbbbb",
        ),
        (
            {"model.shortcut": make_scaled_shortcut(0.5)},
            {"model.shortcut": make_scaled_shortcut(0.25)},
            "shortcut Scaled() #",
        ),
    ],
)
def test_label_shows_a_second_difference(first, second, expected, tmp_path):
    write_run(tmp_path / "a", 4.0, **first)
    write_run(tmp_path / "b", 5.0, **second, **{"model.depth": 8})
    names = get_row_names(tmp_path)
    assert "depth 8" in names[1]
    assert expected in names[1]
    (legend,) = resnets.compare_curves([tmp_path / "a", tmp_path / "b"]).legends
    assert [text.get_text() for text in legend.texts] == names


def test_every_setting_has_its_own_label():
    assert len(set(map(naming.shorten_name, SETTINGS))) == len(SETTINGS)


def test_labels_show_the_settings_that_an_older_run_lacks(tmp_path):
    write_run(tmp_path / "a", 4.0)
    for path in (tmp_path / "a").glob("config*.json"):
        content = json_io.read(path)
        del content["settings"]["model"]["norm"], content["settings"]["train"]["ema"]
        json_io.write(path, content)
    write_run(tmp_path / "b", 6.0, seed=1)
    write_run(tmp_path / "c", 4.0, **{"model.norm": "group", "train.ema": 0.9})
    write_run(tmp_path / "d", 4.0, **{"model.stages": (2, 1)})
    rows = resnets.report(tmp_path)["rows"]
    assert [(row["name"], row["mean"]) for row in rows] == [
        ("depth 14, norm batch, ema 0.0", 5.0),
        ("depth 14, norm group, ema 0.9", 4.0),
        ("stages [2, 1], norm batch, ema 0.0", 4.0),
    ]
    assert resnets.load_runs(tmp_path)[0]["model.norm"] == "batch"


def test_label_omits_implied_settings(tmp_path):
    for name in "dropout", "identity", "none":
        write_run(tmp_path / name, 4.0, **{"model.shortcut": name})
    assert get_row_names(tmp_path) == ["shortcut dropout", "shortcut identity", "shortcut none"]


def test_custom_labels_are_shown_with_the_differences(tmp_path):
    write_run(tmp_path / "a", 4.0)
    write_run(tmp_path / "b", 5.0, seed=1, **{"model.shortcut": "none"})
    figure = resnets.compare_curves({"residual": tmp_path / "a", "plain": tmp_path / "b"})
    assert figure.get_suptitle() == "Differences: seed 0 vs 1; shortcut identity vs none"
    write_study(tmp_path / "study", {"short": [4.0], "long": [5.0]})
    notes = resnets.report(tmp_path / "study")["notes"]
    assert "Row 'long' differs from 'short' in steps 2 vs 1." in notes


def test_report_names_the_parent_and_the_total_steps(tmp_path):
    parent = None
    for name, steps in ("a", 20), ("b", 10), ("c", 5):
        write_run(tmp_path / name, 4.0, parent=parent, **{"train.steps": steps})
        parent = {"source": str(tmp_path / name), "step": steps, "digest": name}
    report = resnets.report(tmp_path)
    assert [(row["name"], row["parent"], row["total_steps"]) for row in report["rows"]] == [
        ("steps 20", None, 20),
        ("steps 10, parent a at step 20 (30 steps in total)", str(tmp_path / "a"), 30),
        ("steps 5, parent b at step 10 (35 steps in total)", str(tmp_path / "b"), 35),
    ]
    note = resnets.report(tmp_path / "c")["notes"][-1]
    assert "starts from b at step 10, and has 35 steps in total" in note
    assert str(tmp_path) not in report.latex() + report.markdown()


def test_rows_are_ordered_by_directory_name_and_default_directories_by_settings(tmp_path):
    depths = {"d110": 110, "d20": 20, "run-0000000a": 104, "run-0000000b": 8, "run-0000000c": 14}
    for name, depth in depths.items():
        write_run(tmp_path / name, 4.0, **{"model.depth": depth})
    report = resnets.report(tmp_path)
    assert [row["settings"]["model.depth"] for row in report["rows"]] == [20, 110, 8, 14, 104]
    assert "The baseline is depth 20." in report.latex()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_tied_seeds_give_no_interval(tmp_path):
    write_study(tmp_path, {"base": [4.0, 4.0], "tied": [5.0, 5.0], "spread": [5.0, 6.0]})
    _, tied, spread = resnets.report(tmp_path)["rows"]
    assert (tied["difference"], tied["interval"]) == (1.0, None)
    assert spread["interval"][0] < 1.5 < spread["interval"][1]


def test_each_row_has_one_colour_in_all_panels():
    colours = {}
    for part in resnets.report(ROOT / "results" / "reduced").figure().subfigs:
        (legend,) = part.legends
        expected = [handle.get_color() for handle in legend.legend_handles]
        assert all([line.get_color() for line in axes.lines] == expected for axes in part.axes)
        for text, colour in zip(legend.texts, expected, strict=True):
            assert colours.setdefault(text.get_text(), colour) == colour
    assert len(set(colours.values())) == len(colours) == 16


LEGACY_TABLE = r"""\begin{table}\centering\footnotesize
\caption{thesis}
\providecommand{\resizebox}[3]{#3}\resizebox{\linewidth}{!}{%
\begin{tabular}{ll}
\hline
row & median \\
\hline
quickstart & 4.00 \\
\hline
\end{tabular}}
\par Errors are on the test set at the last step, in percent. Loss and time are medians.
\end{table}
"""


def test_report_replaces_only_generated_files(tmp_path, cli):
    directory = tmp_path / "[2027] thesis"
    write_run(directory / "lr[0.1]", 4.0)
    table = LEGACY_TABLE  # Release 0.4.0 wrote no record of its files.
    write_run(directory / "lr[0.2]", 5.0, **{"train.learning_rate": 0.2})

    (directory / "report.tex").write_text(f"{table}My discussion.\n")
    status, _, err = cli("report", directory)
    assert status == 1
    assert "report.tex exists" in err
    assert (directory / "report.tex").read_text().endswith("My discussion.\n")

    (directory / "report.tex").write_text(table)
    assert cli("report", directory)[0] == 0
    assert "5.00" in (table := (directory / "report.tex").read_text())

    (directory / "report.tex").write_text(table.replace("4.00", "4.0"))
    before = read_file_tree(directory)
    assert cli("report", directory)[0] == 1
    assert read_file_tree(directory) == before


def test_failed_figure_keeps_the_tables_and_removes_the_stale_figure(tmp_path, monkeypatch, capsys):
    write_run(tmp_path / "a", 4.0)
    resnets.report(tmp_path, tmp_path)
    write_run(tmp_path / "b", 5.0, seed=1)
    monkeypatch.setattr("resnets.plotting.Figure.render", lambda *_: 1 / 0)
    assert resnets.report(tmp_path, tmp_path)["rows"][0]["mean"] == 4.5
    assert "4.50" in (tmp_path / "report.md").read_text()
    assert not (tmp_path / "report.png").exists()
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_figure_in_an_earlier_format_is_redrawn(tmp_path, cli):
    write_run(tmp_path / "a", 4.0)
    assert cli("report", tmp_path, "--format=svg")[0] == 0
    first = (tmp_path / "report.svg").read_bytes()
    (tmp_path / "report.png").write_text("A user's file")
    write_run(tmp_path / "b", 5.0, seed=1)
    assert cli("report", tmp_path, "--format=pdf")[0] == 0
    assert (tmp_path / "report.svg").read_bytes() != first
    assert (tmp_path / "report.png").read_text() == "A user's file"
    pdf = (tmp_path / "report.pdf").read_bytes()
    assert b"/CIDFontType2" in pdf and b"/FontFile2" in pdf  # An embedded TrueType font.
    assert b"/Type3" not in pdf
    assert re.search(rb"/MediaBox \[ 0 0 396 ", pdf)  # 5.5 inches, in points.


@pytest.mark.filterwarnings("error:Glyph")
def test_chinese_text_uses_an_installed_font():
    if not plotting._find_fallback_fonts("猫"):
        pytest.skip("No Chinese font is installed.")
    figure = plotting.Figure(plotting.WIDTH, 1, "猫 $x_{")
    assert figure.render("svg") == plotting.Figure(plotting.WIDTH, 1, "猫 $x_{").render("svg")


@pytest.mark.parametrize("preamble", ["", r"\usepackage{booktabs,graphicx}"])
def test_latex_compiles(preamble, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed.")
    greek = "".join(chr(code) for code in range(0x391, 0x3CA) if code not in range(0x3AA, 0x3B1))
    names = greek.replace("\u03a2", ""), r"[β₂ ≤ 10⁻³] 5% & \input{x} #_^~ $ é", "*ϱϖϰ∆∈∑⊙∼"
    write_study(tmp_path, dict.fromkeys(names, [4.0, 5.0]))
    tables = resnets.report(tmp_path).latex() + resnets.report(tmp_path, x="train.steps").latex()
    document = rf"\documentclass{{article}}{preamble}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stdout[-1000:]


def test_csv_has_a_column_for_each_setting(tmp_path):
    write_run(tmp_path / "a", 4.0, **{"train.log_every": 3})
    write_run(tmp_path / "b", 6.0, seed=1)
    write_run(tmp_path / "c", 7.0, **{"model.depth": 8})
    first, second = csv.DictReader(resnets.report(tmp_path).csv().splitlines())
    assert first.keys() >= SETTINGS.keys() - {"seed"}
    assert [(row["model.depth"], row["mean"]) for row in (first, second)] == [
        ("14", "5.0"),
        ("8", "7.0"),
    ]
    assert (first["train.log_every"], first["train.precision"]) == ("", "float32")


def test_damaged_runs_are_named_and_enter_no_number(tmp_path, cli):
    write_study(tmp_path, {"row": [4.0, 50.0, 60.0, 70.0, 6.0]})
    (row_directory,) = tmp_path.glob("row-*")
    for name in "config.json", "config.backup.json":
        (row_directory / "seed1" / name).write_text("{")
        (row_directory / "seed2" / name).unlink()
    result = row_directory / "seed3" / "result.json"
    result.write_text(result.read_text().replace("70.0", "7.0"))
    shutil.copytree(row_directory / "seed0", row_directory / "seed0 copy")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.json").write_text('{"architectures": ["ResNet"]}')
    report = resnets.report(tmp_path)
    (row,) = report["rows"]
    assert [run["state"] for run in row["runs"]] == ["done", *["damaged"] * 3, "done"]
    assert (row["mean"], row["count"]) == (5.0, 2)
    assert "4.00 - - - 6.00" in report.table()
    expected = ["other", "seed0 copy", "seed1", "seed2", "seed3"]
    assert sorted(Path(path).name for path in report["skipped"]) == expected
    for text in report.markdown(), resnets.report(tmp_path, x="model.depth").latex():
        assert all(name in text for name in expected)


def test_users_metric_is_summarized_without_ranking_divergence(tmp_path, cli):
    for seed, accuracy in enumerate([0.5, 0.7, None]):
        write_run(tmp_path / f"a{seed}", 4.0, scores={"test_accuracy": accuracy}, seed=seed)
    write_run(tmp_path / "a3", None, seed=3)
    write_run(tmp_path / "b", 4.0, scores={"test_accuracy": 0.0125}, **{"model.depth": 8})
    report = resnets.report(tmp_path, metric="test_accuracy")
    first, second = report["rows"]
    assert (first["median"], first["mean"], second["mean"]) == pytest.approx((0.6, 0.6, 0.0125))
    assert "0.6000 ± 0.1414  0.5 0.7 - diverged" in report.table()
    assert "Left out, with no finite test_accuracy: a2." in report["notes"]
    assert get_curves(report.figure().axes[1]) == [[(800, 0.6)], [(800, 0.0125)]]
    status, _, err = cli("report", tmp_path, "--metric=accuracy")
    assert (status, "'test_accuracy'" in err) == (2, True)


def get_curves(axes):
    return [list(map(tuple, line.get_xydata())) for line in axes.lines]


def test_curves_show_the_median_and_range_at_the_steps_of_all_seeds(tmp_path):
    for seed, error in enumerate([4.0, 5.0, 9.0]):
        write_run(tmp_path / "deep" / f"seed{seed}", error, scores={"sharpness": -error}, seed=seed)
    with (tmp_path / "deep" / "seed2" / "metrics.jsonl").open("a") as log:
        log.write(json_io.dumps({"step": 900, "test_error": 99.0}))
    write_run(tmp_path / "shallow", 7.0, **{"model.depth": 8})
    result = {"workdir": str(tmp_path / "shallow"), "steps": 800}  # As `train` returns it.
    figure = resnets.compare_curves([tmp_path / "deep", result])
    assert [text.get_text() for text in figure.legends[0].texts] == ["depth 14", "depth 8"]
    for axes in figure.axes[1], resnets.report(tmp_path).figure().axes[1]:
        assert get_curves(axes) == [[(800, 5.0)], [(800, 7.0)]]
        (band,) = axes.collections
        assert set(band.get_paths()[0].vertices[:, 1]) == {4.0, 9.0}
    assert (figure.axes[2].get_ylabel(), get_curves(figure.axes[2])) == ("sharpness", [[(800, -5)]])
    with pytest.raises(resnets.ResnetsError, match="'both' has 2 experiments"):
        resnets.compare_curves({"both": tmp_path})
    with pytest.raises(resnets.ResnetsError, match="No run logged 'flatness'"):
        resnets.compare_curves(tmp_path, metrics=["flatness"])


def test_seeds_that_were_extended_alike_are_pooled(tmp_path):
    for seed, (step, error) in enumerate([(20, 4.0), (20, 6.0), (10, 9.0)]):
        source = tmp_path / "base" / f"seed{seed}"
        write_run(source, 10.0, seed=seed, **{"train.steps": 20})
        parent = {"source": str(source), "step": step, "digest": str(seed), "experiment": "base"}
        write_run(
            tmp_path / f"longer{seed}", error, parent=parent, seed=seed, **{"train.steps": 30}
        )
    rows = resnets.report(tmp_path)["rows"]
    assert [(row["name"], row["mean"], row["total_steps"]) for row in rows] == [
        ("steps 20", 10.0, 20),
        ("steps 30, parent base resumed at step 20", 5.0, 30),
        ("steps 30, parent base resumed at step 10", 9.0, 30),
    ]
    assert "omits the variance" not in resnets.report(tmp_path).table()
    write_run(tmp_path / "reseeded", 8.0, parent=parent, seed=7, **{"train.steps": 30})
    for x in None, "train.steps":
        assert "omits the variance of the first 10 steps" in resnets.report(tmp_path, x=x).table()
    for name in "reseeded", "longer2":
        shutil.rmtree(tmp_path / name)
    assert "differ in parent (unset, base" in resnets.report(tmp_path, x="train.steps").table()


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """At depth 110, the residual network has more weight decay, and a plain one diverged."""
    root = tmp_path_factory.mktemp("sweep")
    errors = {
        (110, "identity"): [3.0, 5.0],
        (110, "none"): [40.0, None],
        (20, "identity"): [6.0, 8.0],
        (20, "none"): [9.0, 13.0],
        (8, "identity"): [10.0, 11.0],
    }
    for (depth, shortcut), values in errors.items():
        settings = {"model.depth": depth, "model.shortcut": shortcut}
        settings["train.weight_decay"] = 0.5 if (depth, shortcut) == (110, "identity") else 0.25
        for seed, error in enumerate(values):
            write_run(root / f"{depth}-{shortcut}-{seed}", error, seed=seed, **settings)
    return root


def test_sweep_pivots_and_plots_the_means(sweep_directory, tmp_path, cli):
    flags = "--x=model.depth", "--group=model.shortcut", "--format=svg", f"--out={tmp_path}"
    assert cli("report", sweep_directory, *flags)[0] == 0
    assert {path.suffix for path in tmp_path.glob("sweep.*")} == {".csv", ".md", ".svg", ".tex"}
    latex = (tmp_path / "sweep.tex").read_text()
    assert latex[latex.index("\n\\toprule") :].splitlines()[1:8] == [
        r"\toprule",
        r"depth & shortcut identity & shortcut none \\",
        r"\midrule",
        r"8 & 10.50 $\pm$ 0.71 & \textendash{} \\",
        r"20 & 7.00 $\pm$ 1.41 & 11.00 $\pm$ 2.83 \\",
        r"110 & 4.00 $\pm$ 1.41 & 40.00 (n=1, 1 diverged) \\",
        r"\bottomrule",
    ]
    assert r"The runs also differ in weight\_decay (0.25, 0.5)." in latex
    (axes,) = resnets.report(sweep_directory, x="model.depth", group="model.shortcut").figure().axes
    assert "also differ in weight_decay" in axes.figure.get_suptitle()
    means, _, (bars,) = axes.containers[0]
    assert means.get_xydata().tolist() == [[8, 10.5], [20, 7], [110, 4]]
    assert bars.get_segments()[1][:, 1] == pytest.approx([7 - 2**0.5, 7 + 2**0.5])


def test_sweep_never_averages_different_experiments(sweep_directory):
    report = resnets.report(sweep_directory, x="model.shortcut")
    assert "The series are also split by depth." in report["notes"]
    assert [(row["series"], row["x"], row["mean"]) for row in report["rows"]] == [
        ("depth 8", "identity", 10.5),
        ("depth 20", "identity", 7.0),
        ("depth 20", "none", 11.0),
        ("depth 110", "identity", 4.0),
        ("depth 110", "none", 40.0),
    ]
    labels = report.figure().axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == ["identity", "none"]
    selected = resnets.report(sweep_directory, x="model.depth", rows="shortcut none")
    assert [(row["series"], row["x"]) for row in selected["rows"]] == [("", 20), ("", 110)]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--x=depth", "Did you mean model.depth?"),
        ("--x=seed", "differ only in seed are pooled"),
        ("--x=model.gate_bias", "The runs differ in model.depth, model.shortcut"),
        ("--group=model.depth", "needs another setting as x"),
        ("--format=jpg", "invalid choice"),
        ("--rows=nope", "No row has 'nope'"),
    ],
)
def test_invalid_sweep_writes_nothing(flag, message, sweep_directory, cli):
    status, _, err = cli("report", sweep_directory, flag)
    assert (status, message in err) == (2, True), err
    assert not list(sweep_directory.glob("*.*"))
