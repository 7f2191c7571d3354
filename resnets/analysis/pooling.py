"""Labels the measured networks, and pools those that differ only in their seed."""

import statistics
from typing import Any, NamedTuple

from resnets.config import naming
from resnets.config.schema import Settings

type Network = dict[str, Any]


class Member(NamedTuple):
    """A measured network, with its key in the caller's dictionary of sources, if it has one."""

    name: str | None
    traits: Settings
    network: Network


def label_networks(members: list[Member]) -> tuple[list[Network], str]:
    """Returns each network with its "label" and its "row", and the differences between rows."""
    rows: list[list[int]] = []
    for index, member in enumerate(members):
        matches = (row for row in rows if all(_is_other_seed(member, members[i]) for i in row))
        if (row := next(matches, None)) is None:
            rows.append(row := [])
        row.append(index)
    row_traits = []
    for row in rows:
        seeds = sorted(members[index].traits["seed"] for index in row)
        row_traits.append(members[row[0]].traits | {"seed": "/".join(map(str, seeds))})
    row_labels = _make_labels([members[row[0]].name for row in rows], row_traits)
    row_by_index = {i: label for row, label in zip(rows, row_labels, strict=True) for i in row}
    labels = _make_labels([m.name for m in members], [m.traits for m in members])
    networks = [
        {"label": label, **member.network, "row": row_by_index[index]}
        for index, (label, member) in enumerate(zip(labels, members, strict=True))
    ]
    return networks, naming.describe_differences(row_traits)


def group_by_row(networks: list[Network]) -> dict[str, list[Network]]:
    labels = dict.fromkeys(network["row"] for network in networks)
    return {label: [n for n in networks if n["row"] == label] for label in labels}


def pool_seeds(networks: list[Network]) -> Network:
    """Returns one row's networks as one, with "seeds" and the median of each number."""
    excluded = "label", "row", "seed", "others", "differences", "pooled"
    readings = [{k: v for k, v in network.items() if k not in excluded} for network in networks]
    seeds = [network["seed"] for network in networks]
    return {"label": networks[0]["row"], "seeds": seeds, **_compute_medians(readings)}


def _compute_medians(values: list[Any]) -> Any:
    """The median suits norms that differ by powers of ten as well as it suits fractions."""
    if all(value == values[0] for value in values):
        return values[0]
    if isinstance(values[0], dict):
        return {name: _compute_medians([value[name] for value in values]) for name in values[0]}
    if isinstance(values[0], list):
        return [_compute_medians(list(column)) for column in zip(*values, strict=True)]
    return None if None in values else statistics.median(values)


def _is_other_seed(first: Member, second: Member) -> bool:
    differences = naming.describe_differences([m.traits | {"seed": 0} for m in (first, second)])
    is_same_experiment = first.name == second.name and not differences
    return is_same_experiment and first.traits["seed"] != second.traits["seed"]


def _make_labels(names: list[str | None], traits: list[Settings]) -> list[str]:
    """Appends to a name the differences between the entries that share it."""
    labels = {}
    for name in set(names):
        indices = [index for index, other in enumerate(names) if other == name]
        for index, label in zip(
            indices, naming.make_labels([traits[i] for i in indices]), strict=True
        ):
            labels[index] = label if name is None else f"{name}, {label}" if indices[1:] else name
    return [labels[index] for index in range(len(names))]
