"""Loads the model that an analysis measures: a run, or a config at initialisation."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

from ml_collections import ConfigDict

from resnets import build
from resnets.config import identity
from resnets.config.loader import apply_overrides, as_config
from resnets.config.resolver import resolve
from resnets.config.schema import Config, Settings
from resnets.config.shipped import is_config_source
from resnets.data.dataset import Dataset
from resnets.errors import ConfigError
from resnets.models.network import Network
from resnets.runs.listing import find_runs
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.runs.traits import get_traits
from resnets.training import memory
from resnets.training.trained_model import ConfigSource, TrainedModel, load
from resnets.training.trainer import make_seed_keys

type Source = ConfigDict | TrainedModel | str | os.PathLike[str]
type Sources = Source | Sequence[Source]


def open_sources(
    sources: Sources, overrides: Settings, parts_config: ConfigSource, step: Any
) -> Iterator[Config | TrainedModel]:
    """Loads each run at each `step`, and validates each config, without loading a data set."""
    steps = list(dict.fromkeys(step)) if isinstance(step, Iterable) else [step]
    if not steps or not all(s is None or isinstance(s, Integral) and int(s) >= 0 for s in steps):
        raise ConfigError(f"step is {step!r}; expected one or more integers from 0.")
    steps = [s and int(s) for s in steps]
    if not (source_list := sources if isinstance(sources, list | tuple) else [sources]):
        raise ConfigError("Gradient flow needs at least one config or run, and got an empty list.")
    for source in source_list:
        if isinstance(source, str | os.PathLike) and not is_config_source(source):
            yield from (load(run, parts_config, s) for run in _list_runs(source) for s in steps)
        elif steps not in ([None], [source.step if isinstance(source, TrainedModel) else 0]):
            text = ",".join(map(str, steps))
            raise ConfigError(
                f"step={text} requires a run directory, not a config or a loaded model."
            )
        elif isinstance(source, TrainedModel):
            source.check_parts_unchanged()
            yield source
        else:
            yield _resolve_source(source, overrides)


def _list_runs(path: str | os.PathLike[str]) -> Sequence[str | os.PathLike[str]]:
    """Returns the runs below `path`, or else `path` itself, for `load` to open or reject."""
    directory = RunDirectory(path)
    is_parent = directory.path.is_dir() and not directory.has_record()
    return list(find_runs(directory.path).records if is_parent else ()) or [path]


def _resolve_source(source: Any, overrides: Settings) -> Config:
    apply_overrides(config := copy.deepcopy(as_config(source)), overrides)
    build.make_network_spec(resolved := resolve(config))
    for name in "train.init_from", "train.resume_from":
        if resolved[name]:
            raise ConfigError(f"The config sets {name}. Pass that run instead of the config.")
    return resolved


def initialize_model(config: Config, dataset: Dataset) -> TrainedModel:
    """Returns the model with the weights from which training `config` would start."""
    model, key = Network(build.make_network_spec(config)), make_seed_keys(config.seed)[0]
    memory.require_memory_for_state(model.compute_variable_shapes())
    variables, normalizer = model.initial_variables(key), build.compute_normalizer(config, dataset)
    return TrainedModel(config, model, variables, normalizer, 0, dataset.class_names)


def get_model_traits(trained: TrainedModel, dataset: Dataset | None) -> Settings:
    if trained.workdir:  # The stored record has the digests of the run's parts, data and parent.
        record = RunDirectory(trained.workdir).read_record()
    else:
        settings = identity.serialize_settings(trained.config)
        fingerprint = dataset.fingerprint if dataset else None
        record = RunRecord(settings, fingerprint, trained.precision, trained.class_names)
    edit = {"weights": "edited or averaged"} if trained.is_edited else {}
    return get_traits(record, trained.step) | edit
