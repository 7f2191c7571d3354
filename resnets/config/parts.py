"""Records a user-defined part as JSON data, never as code, and compares such records.

| key | value |
|---|---|
| part, arguments | what messages and labels show |
| digest | a hash of the part's trace on fixed reference shapes |
| sample | means of its outputs on fixed inputs, which survive a change in a library's trace |
| libraries | the versions that traced it |
| network, network_digest | digests of the shapes in one network, and of the trace on those |

Up to release 0.4.0, a record had the first three keys only, and its digest was of source code.
"""

import dataclasses
import functools
import hashlib
import json
from typing import Any

from resnets.errors import RunError
from resnets.models.orderings import Ordering

PartRecord = dict[str, Any]
_RELATIVE_TOLERANCE, _NOISE_FLOOR = 1e-3, 1e-6


@dataclasses.dataclass(frozen=True)
class MissingPart:
    """A placeholder for a stored run's user-defined part that inference does not need."""

    record: PartRecord
    setting: str = "train.optimizer"

    def __call__(self, *arguments: Any) -> Any:
        raise RunError(
            f"That run's {self.setting}, {self.record['part']}, is user-defined. Train from the "
            "config that defines it."
        )


def record_part(part: Any, setting: str = "") -> PartRecord:
    """Returns the entries of the part's record that do not depend on a network."""
    if isinstance(part, MissingPart):
        return part.record
    record = _record_signature(part)
    if isinstance(part, Ordering):  # An ordering is data. Stored identities fix this encoding.
        encoded = json.dumps(["Ordering", sorted(record["arguments"].items())])
        return record | {"digest": hashlib.sha256(encoded.encode()).hexdigest()[:16]}
    from resnets.config import part_tracing  # JAX is slow to import.

    traced = part_tracing.trace_on_reference(setting, part, format_record(record))
    return record | {"digest": None, **traced, "libraries": part_tracing.LIBRARIES}


def needs_tracing(value: Any) -> bool:
    return callable(value) and not isinstance(value, MissingPart)


def has_source_digest(recorded: Any) -> bool:
    """Returns whether this record is from 0.4.0 or earlier, whose digest cannot be recomputed."""
    return isinstance(recorded, dict) and "libraries" not in recorded and not _is_ordering(recorded)


def get_digests(record: PartRecord) -> Any:
    """Returns the entries of `record` that enter an experiment's hash."""
    if "libraries" not in record:
        return record
    return [record["digest"], record.get("network_digest")]


def is_same_part(stored: PartRecord, requested: PartRecord) -> bool:
    same_signature = all(stored[key] == requested[key] for key in ("part", "arguments"))
    if "libraries" not in stored and "libraries" not in requested:
        return stored == requested
    if "libraries" not in stored or "libraries" not in requested:
        return same_signature
    same_libraries = stored["libraries"] == requested["libraries"]
    if stored["digest"] and stored["digest"] == requested["digest"]:
        return _has_same_network_digest(stored, requested)
    if not (stored["digest"] or requested["digest"]):  # Neither traces on the reference shapes.
        same_trace = _has_same_network_digest(stored, requested)
        return same_signature and (same_trace or not same_libraries)
    # The traces differ, because of an edit or because a library's implementation changed.
    return not same_libraries and same_signature and _has_close_sample(stored, requested)


def format_unverified(settings: dict[str, Any], run_path: object) -> str | None:
    """Returns a warning if `settings` has records that are matched by name and arguments only."""
    names = [format_record(value) for value in settings.values() if has_source_digest(value)]
    if not names:
        return None
    return (
        f"{run_path} was stored by resnets 0.4.0 or earlier, so only names and arguments identify "
        f"{', '.join(names)}. If you have edited that code since, train in a new --workdir."
    )


def format_part(part: Any) -> str:
    """Formats `part` for a title, without empty parentheses or an ordering's empty fields."""
    if isinstance(part, Ordering):
        steps = [f"{name} {'-'.join(steps)}" for name, steps in vars(part).items() if steps]
        return f"Ordering({', '.join(steps)})"
    return format_record(_record_signature(part)).removesuffix("()")


def format_record(record: PartRecord) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in record["arguments"].items())
    return f"{record['part']}({arguments})"


def _is_ordering(record: PartRecord) -> bool:
    return record["arguments"].keys() == {field.name for field in dataclasses.fields(Ordering)}


def _has_same_network_digest(stored: PartRecord, requested: PartRecord) -> bool:
    """Treats traces on different shapes as equal, because they cannot be compared."""
    comparable = stored.get("network") == requested.get("network")
    return not comparable or stored.get("network_digest") == requested.get("network_digest")


def _has_close_sample(stored: PartRecord, requested: PartRecord) -> bool:
    expected, actual = (list(map(float, r.get("sample", "").split())) for r in (stored, requested))
    # An output that cancels to zero, such as the gradient of a bias before BN, is rounding noise.
    noise = _NOISE_FLOOR * max(expected, default=0)
    # Each pair of means starts with that of the magnitudes, which is the scale of both.
    return len(expected) == len(actual) and all(
        abs(actual[index] - mean) <= _RELATIVE_TOLERANCE * expected[index - index % 2] + noise
        for index, mean in enumerate(expected)
    )


def _record_signature(part: Any) -> PartRecord:
    arguments = {}
    if isinstance(part, functools.partial):
        part, arguments = part.func, part.keywords
    elif dataclasses.is_dataclass(part) and not isinstance(part, type):
        fields = [f for f in dataclasses.fields(part) if f.name not in ("parent", "name")]
        if type(part).__module__ == "flax.linen.normalization":  # These have a dozen options.
            fields = [f for f in fields if getattr(part, f.name) != f.default]
        arguments = {f.name: getattr(part, f.name) for f in fields}
    name = getattr(part, "__name__", type(part).__name__)
    if name == "init":  # JAX's initialisers, such as variance_scaling.<locals>.init.
        name = getattr(part, "__qualname__", name).partition(".")[0]
    return {
        "part": name,
        "arguments": {name: _record_argument(value) for name, value in arguments.items()},
    }


def _record_argument(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_record_argument(item) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    return getattr(value, "__name__", type(value).__name__)
