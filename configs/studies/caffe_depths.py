"""The Caffe generator's ResNets of four depths, on whitened CIFAR-10."""

from resnets import Row, Study


def get_study() -> Study:
    published = {20: 8.5, 32: 7.57, 44: 7.13, 56: 7.0}
    rows = [Row(f"ResNet-{n}", {"model.depth": n}, error) for n, error in published.items()]
    return Study("cifar_caffe", rows, title="The Caffe generator: depth")
