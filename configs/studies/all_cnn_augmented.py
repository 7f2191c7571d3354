"""Springenberg et al. 2015's later results on CIFAR.

Unverified against the paper: the shift of five pixels, that its CIFAR-100 run was augmented, and
the 4.41 of Large All-CNN.
"""

from resnets import Row, Study


def get_study() -> Study:
    augmented, cifar100 = {"data.flip": True, "data.pad": 5}, "All-CNN-C, augmented, CIFAR-100"
    rows = [
        Row("All-CNN-C", {}, 9.08),
        Row("All-CNN-C, augmented", augmented, 7.25),
        Row("Large All-CNN", {}, 4.41, config="cifar_large_all_cnn"),
        Row(cifar100, {**augmented, "data.name": "cifar100"}, 33.71, baseline=cifar100),
    ]
    return Study("cifar_all_cnn", rows, title="Springenberg et al. 2015: augmentation")
