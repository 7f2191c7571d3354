"""He et al. 2016b's headline, Figure 1: ResNet-1001 with either unit, on CIFAR-10."""

from resnets import Row, Study


def get_study() -> Study:
    rows = [
        Row("original", {"model.ordering": "original"}, 7.61),
        Row("pre-activation", {"model.ordering": "full_preact"}, 4.92),
    ]
    title = "He et al. 2016b: ResNet-1001"
    return Study("cifar_resnet", rows, title=title, seeds=5, overrides={"model.depth": 1001})
