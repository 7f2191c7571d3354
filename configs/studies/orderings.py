"""Where BN and ReLU go in a unit: He et al. 2016b, Table 2. Medians of five runs."""

from resnets import Row, Study

PUBLISHED = {  # At 110 and at 164 layers.
    "original": (6.61, 5.93),
    "bn_after_add": (8.17, 6.50),
    "relu_before_add": (7.84, 6.14),
    "relu_preact": (6.71, 5.91),
    "full_preact": (6.37, 5.46),
}


def get_study() -> Study:
    rows = [
        Row(
            f"{ordering} {depth}",
            {"model.ordering": ordering, "model.depth": depth},
            errors[column],
            baseline=f"original {depth}",
        )
        for column, depth in enumerate((110, 164))
        for ordering, errors in PUBLISHED.items()
    ]
    return Study("cifar_resnet", rows, title="He et al. 2016b, Table 2: orderings", seeds=5)
