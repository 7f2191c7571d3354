"""Springenberg et al. 2015's ImageNet network: top-1 error on the centre crop."""

from resnets import Row, Study


def get_study() -> Study:
    rows = [Row("ImageNet All-CNN", {}, 41.2)]
    return Study("imagenet_all_cnn", rows, title="Springenberg et al. 2015: ImageNet", seeds=1)
