"""Shortcuts other than the identity, in the original ResNet-110: He et al. 2016b, Table 1.

The paper gives the median of five runs, and "fail" for an error above 20%.
"""

from resnets import Row, Study

BIAS = "model.gate_bias"


def get_study() -> Study:
    def scale_paths(shortcut: float, branch: float) -> dict[str, object]:
        factors = {"model.shortcut_scale": shortcut, "model.branch_scale": branch}
        return {"model.shortcut": "scaled", **factors}

    exclusive, gate = {"model.shortcut": "exclusive_gate"}, {"model.shortcut": "shortcut_gate"}
    rows = [
        Row("original", {}, 6.61),
        Row("no shortcut", {"model.shortcut": "none"}, "fail"),
        Row("scaled 0.5, branch 1", scale_paths(0.5, 1), "fail"),
        Row("scaled 0.5, branch 0.5", scale_paths(0.5, 0.5), 12.35),
        Row("exclusive gate, bias 0 to -5", exclusive, "fail", search={BIAS: range(0, -6, -1)}),
        Row("exclusive gate, bias -6", exclusive | {BIAS: -6}, 8.70),
        Row("exclusive gate, bias -7", exclusive | {BIAS: -7}, 9.81),
        Row("shortcut-only gate, bias 0", gate | {BIAS: 0}, 12.86),
        Row("shortcut-only gate, bias -6", gate | {BIAS: -6}, 6.91),
        Row("1×1 convolution", {"model.shortcut": "conv1x1"}, 12.22),
        Row("dropout 0.5", {"model.shortcut": "dropout"}, "fail"),
    ]
    return Study("cifar_resnet", rows, title="He et al. 2016b, Table 1: shortcuts", seeds=5)
