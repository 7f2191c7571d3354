"""The Caffe generator's networks, each trained once and tested with two kinds of BN statistics."""

from resnets import Row, Study

BATCH_BN = {"eval.bn_statistics": "batch"}


def get_study() -> Study:
    rows = []
    for depth, (running, batch) in {32: (8.11, 8.81), 44: (7.74, 8.41), 56: (7.36, 7.98)}.items():
        overrides, name = {"model.depth": depth}, f"{depth}, running"
        rows += [
            Row(name, overrides, running, baseline=name),
            Row(f"{depth}, each batch's own", overrides, batch, baseline=name, evaluate=BATCH_BN),
        ]
    shorter = {"train.steps": 64_000, "train.milestones": (0.5, 0.75)}
    return Study("cifar_caffe", rows, title="The Caffe generator: BN statistics", overrides=shorter)
