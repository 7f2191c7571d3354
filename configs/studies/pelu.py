"""PELU's nine rows on CIFAR-10 and CIFAR-100, from its author's logs.

A published figure is that source's "mean / min", which the report gives for our runs too.
"""

from resnets import Row, Study

FORM, ACTIVATION = "model.pelu_form", "model.activation"
BN: dict[str, object] = {"model.bn_before_activation": True}
ROWS: dict[str, tuple[dict[str, object], str, str]] = {
    "BN ReLU": (BN | {ACTIVATION: "relu"}, "5.67 / 5.41", "25.92 / 24.99"),
    "PELU div_mul": ({FORM: "div_mul"}, "5.51 / 5.36", "25.02 / 24.55"),
    "PELU div_div": ({FORM: "div_div"}, "5.73 / 5.60", "25.68 / 25.17"),
    "PELU mul_div": ({FORM: "mul_div"}, "6.51 / 6.01", "26.33 / 25.48"),
    "PELU mul_mul": ({FORM: "mul_mul"}, "6.74 / 6.12", "26.20 / 25.24"),
    "ELU": ({ACTIVATION: "elu"}, "6.55 / 5.99", "26.59 / 25.08"),
    "BN PReLU": (BN | {ACTIVATION: "prelu"}, "5.61 / 5.36", "25.83 / 25.50"),
    "BN PELU": (BN, "6.24 / 5.85", "26.04 / 25.38"),
    "BN ELU": (BN | {ACTIVATION: "elu"}, "11.20 / 10.39", "35.52 / 34.75"),
}


def get_study() -> Study:
    rows = []
    for column, data in enumerate(("cifar10", "cifar100")):
        for name, (model, *published) in ROWS.items():
            overrides = {"data.name": data, **model}
            baseline = f"{data}, BN ReLU"
            rows.append(Row(f"{data}, {name}", overrides, published[column], baseline=baseline))
    return Study("cifar_pelu", rows, title="Trottier et al. 2016: PELU", seeds=5, per_epoch=True)
