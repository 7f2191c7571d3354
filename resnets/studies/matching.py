"""Finds the stored runs of an experiment by its identity, whatever their directory is named."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from resnets import build, console
from resnets.config import identity
from resnets.config.resumption import split_checkpoint_reference
from resnets.config.schema import Config, Settings
from resnets.config.settings.data import get_in_memory_shape
from resnets.data.dataset import Dataset
from resnets.errors import ResnetsError, RunError
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.pooling import has_legacy_part
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.studies.study_directory import StudyDirectory
from resnets.training.run_lookup import find_run_directory
from resnets.training.run_start import compute_identity


class RunMatcher:
    """Maps each config, at seed 0, to the key of the directory that contains all its seeds."""

    def __init__(
        self, directory: StudyDirectory, records: dict[Path, RunRecord], row_names: Collection[str]
    ) -> None:
        self._datasets: dict[tuple[object, ...], Dataset] = {}
        self._matched_identities: dict[str, Settings] = {}
        self._runs: dict[str, dict[Path, RunRecord]] = {}
        for path, record in records.items():
            at_seed_0 = replace(record, settings=record.settings | {"seed": 0})
            self._runs.setdefault(path.parent.name.rpartition("-")[2], {})[path] = at_seed_0
        stored_rows = manifest.rows if (manifest := directory.read_manifest()) else []
        self._previous_keys = {row.name: row.keys for row in stored_rows if row.name in row_names}

    def find_keys(self, row_name: str, config: Config, will_train: bool) -> tuple[str, str]:
        """Returns the key, and the provisional key, which hashes paths instead of their content.

        Unless `will_train`, data is read only to check stored runs that have the same settings.
        """
        settings = identity.serialize_settings(config)
        resumed = config.train.resume_from and f"resumed {config.train.resume_from}"
        parent = {"digest": source} if (source := resumed or config.train.init_from) else None
        by_paths = identity.build_identity(settings, f"unread {config.data.dir}", parent)
        key = provisional_key = identity.compute_short_hash(by_paths)
        candidates = self._find_same_settings(row_name, settings)
        try:
            if will_train or candidates:
                key = self._match_identity(config, settings, candidates)
        except ResnetsError as error:
            if will_train:
                raise
            console.log_warning(f"Stored runs are matched by path, and not by content. {error}")
            key = next((k for k, record in candidates.items() if _has_paths(record, config)), key)
        return key, provisional_key

    def _find_same_settings(self, row_name: str, settings: Settings) -> dict[str, RunRecord]:
        """Returns a record for each key with these settings, the row's previous keys first."""
        previous_keys = self._previous_keys.get(row_name, [])
        other_keys = set().union(*self._previous_keys.values()) - set(previous_keys)
        candidates = {}
        for key in dict.fromkeys([*previous_keys, *self._runs]):
            record = next(iter(self._runs.get(key, {}).values()), None)
            # Another row may have another part with the same name, such as a second lambda.
            if record and not (key in other_keys and has_legacy_part(record)):
                requested = replace(record, settings=settings)
                if not identity.list_differences(record.identity, requested.identity):
                    candidates[key] = record
        return candidates

    def _match_identity(
        self, config: Config, settings: Settings, candidates: dict[str, RunRecord]
    ) -> str:
        dataset = self.load_dataset(config)
        parents = [r.parent for r in candidates.values() if r.parent and _has_parent(r, config)]
        if parents and not Checkpoints(RunDirectory(parents[0]["source"]).checkpoints).list_steps():
            # The parent was deleted, so its digest is the one that its children recorded.
            requested = identity.build_identity(settings, dataset.fingerprint, parents[0])
        else:
            requested = compute_identity(config, dataset)
        for key in candidates:
            if self._has_experiment(key, config, requested):
                self._matched_identities[key] = requested
                return key
        for path, record in (run for key in candidates for run in self._runs[key].items()):
            is_same_data = dataset.matches_fingerprint(record.data_fingerprint)
            if _has_paths(record, config) and not is_same_data:
                raise RunError(
                    f"{path} was trained on other images than "
                    f"{config.data.dir or config.data.name} now has. Choose another --workdir."
                )
        key = identity.compute_short_hash(requested)
        while key in self._runs:  # The runs under this key belong to another experiment.
            key = identity.compute_short_hash({"occupied": key})
        return key

    def _has_experiment(self, key: str, config: Config, requested: Settings) -> bool:
        if key in self._matched_identities:
            return not identity.list_differences(self._matched_identities[key], requested)
        runs = self._runs[key]
        if any(identity.list_differences(record.identity, requested) for record in runs.values()):
            return False
        if legacy_path := next((p for p, record in runs.items() if has_legacy_part(record)), None):
            try:  # It raises unless the requested parts reproduce the run's logged test loss.
                find_run_directory(config, RunDirectory(legacy_path).read_record(), legacy_path)
            except RunError:
                return False
        return True

    def load_dataset(self, config: Config) -> Dataset:
        data = config.data
        transform = get_in_memory_shape(config) or build.make_resize_and_crop(config)
        source = data.name, data.dir, data.classes, data.validation, transform
        if source not in self._datasets:
            self._datasets[source] = build.open_dataset(config)
        return self._datasets[source]


def _has_parent(record: RunRecord, config: Config) -> bool:
    if reference := config.train.resume_from:
        source, step = split_checkpoint_reference(reference)
        is_same_step = step in (None, record.resumed_step)
        return bool(record.resumed_step) and is_same_step and _get_source(record) == source
    return not record.resumed_step and _get_source(record) == config.train.init_from


def _get_source(record: RunRecord) -> str | None:
    return record.parent["source"] if record.parent else None


def _has_paths(record: RunRecord, config: Config) -> bool:
    return record.settings["data.dir"] == config.data.dir and _has_parent(record, config)
