"""The config class, which records the origin of each value, and its flat form."""

import enum
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from resnets.config.settings import SETTINGS, Settings

# A setting with a condition starts as None, which stands for its default while it is active.
INITIAL_VALUES = {name: None if s.condition else s.default for name, s in SETTINGS.items()}
INITIAL_VALUES |= {n: SETTINGS[n].default for n in ("train.learning_rate", "train.warmup_steps")}


class Origin(enum.Enum):
    """Who assigned a value, which decides whether the value may be discarded."""

    DEFAULT = enum.auto()  # Also a shipped recipe or stored run. Imported weights may replace it.
    FILE = enum.auto()  # A user's config file. It is discarded if the setting becomes inactive.
    CALLER = enum.auto()  # An override or later assignment. An inactive setting is an error.


class Config(ConfigDict):
    """A ConfigDict that records the origin of each of its values."""

    @property
    def origins(self) -> dict[str, Origin]:
        return self.__dict__.setdefault("_origins", {})

    def __setitem__(self, key: str, value: Any) -> None:
        is_placeholder = value is None and key not in self
        super().__setitem__(key, value)
        self.origins[key] = Origin.DEFAULT if is_placeholder else Origin.CALLER

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # Assigns every key.
        self.origins.update(state.get("_origins", {}))


def default_config() -> Config:
    """Returns a config of the defaults that docs/settings.md lists.

    Returns:
        A locked ConfigDict. A setting that depends on others is None, which selects its default.

    Example:
        >>> config = resnets.default_config()
        >>> config.model.depth = 20
    """
    return unflatten(INITIAL_VALUES, origins={})


def unflatten(values: Settings, origins: Mapping[str, Origin] | None = None) -> Config:
    """Builds a config. Values count as the caller's, or as defaults if `origins` omits them."""
    config = Config(type_safe=False)
    for name, value in values.items():
        section_name, _, key = name.rpartition(".")
        if section_name and section_name not in config:
            config[section_name] = Config(type_safe=False)
        section = config[section_name] if section_name else config
        section[key] = value
        if origins is not None:
            section.origins[key] = origins.get(name, Origin.DEFAULT)
    return config.lock()


def flatten(config: ConfigDict | Mapping[str, Any], keep_references: bool = False) -> Settings:
    """Returns the values by dotted name. `keep_references` leaves FieldReferences unevaluated."""
    values = {}
    items = config.items(keep_references) if isinstance(config, ConfigDict) else config.items()
    for key, value in items:
        if key not in SETTINGS and isinstance(value, ConfigDict | Mapping):
            section = flatten(value, keep_references) if keep_references else value
            values.update({f"{key}.{name}": item for name, item in section.items()})
        else:
            values[key] = value
    return values


def get_assigned_settings(config: ConfigDict) -> dict[str, Origin]:
    """Returns the origin of each setting that the user assigned, by dotted name."""
    values = flatten(config)
    # A plain ConfigDict records no origins. A None in it is deliberate only if it is partial.
    is_partial = values.keys() < SETTINGS.keys()
    origins = {n: Origin.CALLER for n, value in values.items() if value is not None or is_partial}
    for prefix, section in ("", config), *((f"{key}.", item) for key, item in config.items()):
        if isinstance(section, Config):
            origins |= {prefix + key: origin for key, origin in section.origins.items()}
    return {n: origin for n, origin in origins.items() if n in values and origin != Origin.DEFAULT}
