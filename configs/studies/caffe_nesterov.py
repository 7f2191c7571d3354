"""The Caffe generator's ResNet-44, with plain and with Nesterov momentum."""

from resnets import Row, Study


def get_study() -> Study:
    rows = [Row("plain momentum", {}, 7.13), Row("Nesterov", {"train.nesterov": True}, 7.35)]
    title = "The Caffe generator: momentum"
    return Study("cifar_caffe", rows, title=title, overrides={"model.depth": 44})
