"""Measures the gradient and the forward signal at every unit of one or more networks."""

import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tabulate import tabulate

from resnets import build
from resnets.analysis import pooling
from resnets.analysis.ablation import compute_ablation_errors
from resnets.analysis.measurement import Batch, measure_network
from resnets.analysis.model_sources import Sources, get_model_traits, initialize_model, open_sources
from resnets.config.schema import Config, Settings
from resnets.data.dataset import Dataset
from resnets.data.order import get_example_indices
from resnets.errors import ConfigError
from resnets.runs.figure_formats import FIGURE_FORMATS, check_figure_format
from resnets.runs.file_io import check_outputs, is_recorded_output, to_json, write_result_files
from resnets.training import devices, memory
from resnets.training.evaluate_run import apply_evaluation_overrides, load_evaluation_data
from resnets.training.trained_model import ConfigSource, TrainedModel

if TYPE_CHECKING:
    from resnets.plotting import Figure


class GradientFlow(dict[str, Any]):
    """The contents of gradflow.json. A notebook displays its "paths" or "gradients" figure."""

    unlabeled_differences = ""  # Automatic labels show every difference; custom ones may not.

    @property
    def networks(self) -> list[dict[str, Any]]:
        return [self, *self["others"]]

    def figures(self) -> "dict[str, Figure]":
        """Returns the figures "gradients", "signal" and, if measured, "paths" and "removal"."""
        from resnets.analysis.figures import plot_gradient_flow  # Matplotlib may fail to import.

        return plot_gradient_flow(pooling.group_by_row(self.networks), self.unlabeled_differences)

    def table(self) -> str:
        """Formats each row's loss and the gradient norms at its first and last units."""
        rows = list(map(pooling.pool_seeds, pooling.group_by_row(self.networks).values()))
        cells, notes = [], []
        if self.unlabeled_differences:
            notes.append(f"Differences: {self.unlabeled_differences}")
        for row in rows:
            units, name = row["units"], row["label" if rows[1:] else "model"]
            name += f" (median of {len(row['seeds'])} seeds)" if row["seeds"][1:] else ""
            norms = units[-1]["gradient_norm"], units[0]["gradient_norm"], units[0]["direct_norm"]
            cells.append([row["loss"], *norms, name])
            notes += [
                f"{name}: {note}" for note in (_describe_paths(row), _describe_removal(row)) if note
            ]
        title = f"Gradient norms on {self['images']} images, {self['bn_statistics']} BN statistics:"
        headers = "cross-entropy", "last unit", "first unit", "first, direct", "network"
        formats = ".3g", ".2e", ".2e", ".2e"
        table = tabulate(cells, headers, "plain", formats, missingval="null", disable_numparse=[4])
        return "\n".join([title, table, *notes])

    def _repr_png_(self) -> Any:
        return self.figures()["paths" if "path_norms" in self else "gradients"]._repr_png_()

    def __repr__(self) -> str:
        return f"<gradient flow of {'; '.join(pooling.group_by_row(self.networks))}>"


def _describe_paths(row: dict[str, Any]) -> str | None:
    cumulative = np.cumsum([share or 0 for share in row.get("path_shares", [0])])
    if not cumulative[-1] > 0:
        return None
    low, high = (np.argmax(cumulative >= fraction * cumulative[-1]) for fraction in (0.05, 0.95))
    lengths = f"{low} to {high}" if low < high else low
    return (
        f"paths through {lengths} of {len(row['units'])} branches carry 90% of the gradient or more"
    )


def _describe_removal(row: dict[str, Any]) -> str | None:
    errors = [unit.get("test_error_without") for unit in row["units"]]
    if not (errors := [error for error in errors if error is not None]):
        return None
    return (
        f"test error {row['test_error']:.2f}%, and {min(errors):.2f}% to {max(errors):.2f}% with "
        "one unit removed"
    )


@memory.translate_oom_errors("Use fewer images, or a smaller network.")
def gradient_flow(
    sources: Sources | Mapping[str, Sources],
    out: str | os.PathLike[str] | None = None,
    *,
    images: int | Batch = 16,
    bn_statistics: str = "batch",
    paths: bool = False,
    remove_units: bool = False,
    overrides: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    step: int | Iterable[int] | None = None,
    format: str = "png",
) -> GradientFlow:
    """Measures both terms of the gradient at every unit (He et al. 2016b, Eq. 5 and 8).

    Networks that differ only in their seed share one row of the table and one line of each figure.

    Args:
        sources: A config (measured at initialisation), a run directory, a directory of runs or a
            loaded model; a list of these; or a dictionary of either by label.
        out: The output directory for gradflow.json and the figures.
        images: A number of training images, or uint8 images (N, H, W, C) and their labels (N,).
        bn_statistics: "batch" as in training, or "running" as in evaluation.
        paths: Whether to also split the gradient at the first unit's input by the number of
            branches that it crossed (Veit et al. 2016).
        remove_units: Whether to also evaluate each trained model with each unit removed.
        overrides: Settings by dotted name. A run accepts only evaluation settings.
        config: As for `resnets.load`.
        step: One or several checkpoints of each run, where 0 is its initial weights.
        format: The figures' file format: "png", "pdf" or "svg".

    Returns:
        The first network's results, whose "units" has one dictionary per unit, and whose
        "path_norms" has one entry more. Its `networks` attribute lists those of all networks.

    Example:
        >>> len(resnets.gradient_flow("quickstart", paths=True)["path_norms"])
        7
    """
    if bn_statistics not in ("batch", "running"):
        raise ConfigError(f"bn_statistics is {bn_statistics!r}; expected batch or running.")
    check_figure_format(format)
    overrides = dict(overrides or {})
    named: Mapping[Any, Sources] = sources if isinstance(sources, Mapping) else {None: sources}
    opened = [
        (None if name is None else str(name), source)
        for name in named
        for source in open_sources(named[name], overrides, config, step)
    ]
    if not opened:
        raise ConfigError("Gradient flow needs at least one config or run.")
    if remove_units and not all(isinstance(source, TrainedModel) for _, source in opened):
        raise ConfigError("Removing units needs a trained run, not a config.")
    is_drawn = {"gradients": True, "signal": True, "paths": paths, "removal": remove_units}
    if out is not None:  # Fail before the computation.
        figure_files = [f"{name}.{format}" for name in is_drawn if is_drawn[name]]
        check_outputs(Path(out), ["gradflow.json", *figure_files])

    devices.use_compilation_cache()
    options = overrides, images, bn_statistics, paths, remove_units
    members = [pooling.Member(name, *_measure_source(source, *options)) for name, source in opened]
    if all(m.traits["step"] == m.traits["train.steps"] for m in members):  # It would be repeated.
        members = [m._replace(traits=m.traits | {"step": None}) for m in members]
    networks, differences = pooling.label_networks(members)
    pooled = [pooling.pool_seeds(row) for row in pooling.group_by_row(networks).values() if row[1:]]
    result = GradientFlow(networks[0], differences=differences, others=networks[1:], pooled=pooled)
    result.unlabeled_differences = differences if isinstance(sources, Mapping) else ""
    if out is not None:
        _write_outputs(result, Path(out).expanduser(), list(is_drawn), format)
    return result


def _write_outputs(result: GradientFlow, directory: Path, names: list[str], format: str) -> None:
    """Also redraws the formats of an earlier call, so that no figure contradicts gradflow.json."""
    formats = [
        other
        for other in FIGURE_FORMATS
        if other == format or any(is_recorded_output(directory / f"{n}.{other}") for n in names)
    ]

    def render_figures() -> dict[str, bytes]:
        figures = result.figures()
        return {f"{n}.{f}": figures[n].render(f) for n, f in itertools.product(figures, formats)}

    stale_files = [f"{name}.{suffix}" for name, suffix in itertools.product(names, formats)]
    texts = {"gradflow.json": to_json(result, indent=1)}
    write_result_files(directory, texts, render_figures, stale_files)


def _measure_source(
    source: Config | TrainedModel,
    overrides: Settings,
    images: int | Batch,
    bn_statistics: str,
    paths: bool,
    remove_units: bool,
) -> tuple[Settings, dict[str, Any]]:
    """Returns the network's traits and its entry in gradflow.json."""
    dataset: Dataset | None
    if not isinstance(source, TrainedModel):
        dataset = build.open_dataset(source)
        batch = _select_batch(images, source.seed, len(dataset.class_names), dataset)
        trained = initialize_model(source, dataset)
    else:
        if remove_units or not isinstance(images, tuple):
            trained, dataset = load_evaluation_data(source, overrides)
        else:
            trained, dataset = apply_evaluation_overrides(source, overrides), None
        batch = _select_batch(images, trained.config.seed, len(trained.class_names), dataset)
    network = {
        "model": trained.model.description.title,
        "data": trained.config.data.name,
        "seed": trained.config.seed,
        "step": trained.step,
        "images": len(batch[1]),
        "bn_statistics": bn_statistics,
        **measure_network(trained, batch, bn_statistics == "batch", paths),
    }
    if remove_units and dataset:
        errors = compute_ablation_errors(trained, dataset.test)
        network["test_error"] = errors[None]
        for index, unit in enumerate(network["units"]):
            unit["test_error_without"] = errors.get(index)
    return get_model_traits(trained, dataset), network


def _select_batch(
    images: int | Batch, seed: int, class_count: int, dataset: Dataset | None
) -> Batch:
    if isinstance(images, tuple):
        pixels, labels = map(np.asarray, images)
        if labels.shape != pixels.shape[:1] or not np.isin(labels, range(class_count)).all():
            raise ConfigError(f"Each image needs one label, a class index below {class_count}.")
        return pixels, labels.astype(np.int32)
    assert dataset
    if not 1 <= images <= len(dataset.train):
        raise ConfigError(f"images is {images}; expected a count from 1 to {len(dataset.train):,}.")
    batch = dataset.train[get_example_indices(seed, len(dataset.train), 0, images)]
    return batch.images, batch.labels
