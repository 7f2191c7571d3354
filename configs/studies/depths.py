"""Plain and residual networks of growing depth on CIFAR-10: He et al. 2016a, Table 6 and Figure 6.

Only networks of 110 layers and more warm up. The paper only plots the plain networks' errors.
"""

from resnets import Row, Study

# For 110 layers, the mean of five runs. The best had 6.43.
PUBLISHED = {20: 8.75, 32: 7.51, 44: 7.17, 56: 6.97, 110: 6.61, 1202: 7.93}


def get_study() -> Study:
    rows = []
    for depth, published in PUBLISHED.items():
        overrides = {"model.depth": depth, "train.warmup_steps": 400 if depth >= 110 else 0}
        rows.append(Row(f"ResNet-{depth}", overrides, published, baseline="ResNet-20"))
        if depth <= 110:
            plain = overrides | {"model.shortcut": "none"}
            plain_error = "above 60" if depth == 110 else None
            rows.append(Row(f"plain-{depth}", plain, plain_error, baseline="plain-20"))
    return Study("cifar_resnet", rows, title="He et al. 2016a, Table 6: depth", seeds=5)
