"""The original unit against the pre-activation one: He et al. 2016b, Table 3."""

from resnets import Row, Study

PUBLISHED = [
    ("cifar10", 110, "single", 9.90, 8.91),
    ("cifar10", 110, "basic", 6.61, 6.37),
    ("cifar10", 164, "bottleneck", 5.93, 5.46),
    ("cifar10", 1001, "bottleneck", 7.61, 4.92),
    ("cifar100", 164, "bottleneck", 25.16, 24.33),
    ("cifar100", 1001, "bottleneck", 27.82, 22.71),
]


def get_study() -> Study:
    rows = []
    for data, depth, unit, original, preactivation in PUBLISHED:
        common = {"data.name": data, "model.depth": depth, "model.unit": unit}
        name = f"{data}, {depth} {unit}"
        for ordering, error in ("original", original), ("full_preact", preactivation):
            overrides = common | {"model.ordering": ordering}
            rows.append(Row(f"{name}, {ordering}", overrides, error, baseline=f"{name}, original"))
    return Study("cifar_resnet", rows, title="He et al. 2016b, Table 3: pre-activation", seeds=5)
