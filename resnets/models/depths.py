"""Which depths each kind of unit allows."""

from resnets.errors import ConfigError

MAX_DEPTH = 20_000
STAGES = 3
KERNEL_SIZES = {"basic": (3, 3), "bottleneck": (1, 3, 1), "single": (3,)}
# He et al. 2016a, Table 1, and 2016b, §5: the unit, and how many each stage has.
IMAGENET_DEPTHS = {
    18: ("basic", (2, 2, 2, 2)),
    34: ("basic", (3, 4, 6, 3)),
    50: ("bottleneck", (3, 4, 6, 3)),
    101: ("bottleneck", (3, 4, 23, 3)),
    152: ("bottleneck", (3, 8, 36, 3)),
    200: ("bottleneck", (3, 24, 36, 3)),
}


def get_imagenet_unit(depth: int, unit: str | None) -> str:
    if depth not in IMAGENET_DEPTHS:
        raise ConfigError(
            f"model.depth={depth} is impossible with model.layout=imagenet: "
            f"choose from {', '.join(map(str, IMAGENET_DEPTHS))}."
        )
    if unit not in (None, expected := IMAGENET_DEPTHS[depth][0]):
        raise ConfigError(f"model.unit={unit} is impossible: ResNet-{depth} has {expected} units.")
    return expected


def _get_depth_period(unit: str) -> int:
    return STAGES * len(KERNEL_SIZES[unit])


def _is_valid_depth(depth: int, unit: str) -> bool:
    return 2 < depth <= MAX_DEPTH and (depth - 2) % _get_depth_period(unit) == 0


def choose_unit(depth: int, unit: str | None) -> str:
    """Checks that `depth` suits `unit`, or picks the papers' unit for that depth."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"model.depth={depth} is past the limit of {MAX_DEPTH:,} layers.")
    candidates = [unit] if unit else ["bottleneck"] if depth == 164 else ["basic", "bottleneck"]
    for candidate in candidates:
        if _is_valid_depth(depth, candidate):
            return candidate
    valid = [d for d in range(MAX_DEPTH + 1) if any(_is_valid_depth(d, c) for c in candidates)]
    nearest = [d for d in valid if d < depth][-1:] + [d for d in valid if d > depth][:1]
    rules = " or ".join(f"{_get_depth_period(c)}n+2 ({c} units)" for c in candidates)
    raise ConfigError(
        f"model.depth={depth} is impossible: a depth is {rules}. "
        f"Nearest valid: {' and '.join(map(str, nearest))}."
    )


def check_stages(unit_counts: tuple[int, ...], unit: str) -> str:
    """Returns `unit`, if the stages are within the limit on depth."""
    if (depth := sum(unit_counts) * len(KERNEL_SIZES[unit]) + 2) > MAX_DEPTH:
        raise ConfigError(f"model.stages gives {depth:,} layers, past the limit of {MAX_DEPTH:,}.")
    return unit


def count_units(depth: int, unit: str, imagenet: bool) -> tuple[int, ...]:
    """Returns the number of units in each stage."""
    if imagenet:
        return IMAGENET_DEPTHS[depth][1]
    return ((depth - 2) // _get_depth_period(choose_unit(depth, unit)),) * STAGES
