"""The ResNets of He et al. 2016b, Table 4. Its other rows are other authors' methods.

The run at batch 64 comes from the authors' Torch code, and so has that recipe for 200 epochs.
"""

from resnets import Row, Study

AT_BATCH_64 = {
    "model.ordering": "full_preact",
    "model.depth": 1001,
    "train.batch_size": 64,
    "train.epochs": 200,
    "train.milestones": (80 / 200, 121 / 200),
}


def get_study() -> Study:
    def make_row(data: str, ordering: str, depth: int, published: float) -> Row:
        overrides = {"data.name": data, "model.ordering": ordering, "model.depth": depth}
        baseline = "cifar10, original 110" if data == "cifar10" else "cifar100, original 164"
        return Row(f"{data}, {ordering} {depth}", overrides, published, baseline=baseline)

    rows = [
        make_row("cifar10", "original", 110, 6.61),
        make_row("cifar10", "original", 1202, 7.93),
        make_row("cifar10", "full_preact", 164, 5.46),
        make_row("cifar10", "full_preact", 1001, 4.92),
        Row("cifar10, full_preact 1001, batch 64", AT_BATCH_64, 4.62, config="cifar_torch"),
        make_row("cifar100", "original", 164, 25.16),
        make_row("cifar100", "original", 1001, 27.82),
        make_row("cifar100", "full_preact", 164, 24.33),
        make_row("cifar100", "full_preact", 1001, 22.71),
    ]
    return Study("cifar_resnet", rows, title="He et al. 2016b, Table 4: CIFAR", seeds=5)
