"""Pooling against strides on CIFAR-10, without augmentation: Springenberg et al. 2015, Table 3.

As in the paper, each network takes the best of four learning rates, by validation error.
"""

from resnets import Row, Study

PUBLISHED = [  # For A, B and C.
    ("Model ", "base", (12.47, 10.20, 9.74)),
    ("Strided-CNN-", "strided", (13.46, 10.98, 10.19)),
    ("ConvPool-CNN-", "conv_pool", (10.21, 9.33, 9.31)),
    ("All-CNN-", "all_cnn", (10.30, 9.10, 9.08)),
]


def get_study() -> Study:
    rows = [
        Row(
            f"{prefix}{base}",
            {"model.base": base, "model.variant": variant},
            errors[column],
            baseline=f"Model {base}",
            search={"train.learning_rate": [0.25, 0.1, 0.05, 0.01]},
        )
        for column, base in enumerate("ABC")
        for prefix, variant, errors in PUBLISHED
    ]
    return Study("cifar_all_cnn", rows, title="Springenberg et al. 2015, Table 3")
