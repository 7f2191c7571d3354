"""Groups layer specs into the fused convolutions that a backend covers."""

from dataclasses import dataclass

from resnets.models.spec import Act, Conv, Layer, Layers, Norm, Shape, compute_output_shape
from resnets.ops.fused_conv import Backend, ConvShape


@dataclass(frozen=True)
class FusedConv:
    """`conv`, after `norm` and a ReLU if `norm` is given."""

    norm: Norm | None
    conv: Conv
    shape: ConvShape


Steps = tuple[Layer | FusedConv, ...]


def fuse_layers(
    layers: Layers, shape: Shape, batch: int, groups: int, backend: Backend, is_relu: bool
) -> Steps:
    """Returns `layers`, with a `FusedConv` for each convolution that `backend` supports.

    `shape` is that of one input image, and `is_relu` says whether a `Norm` and an `Act` are BN and
    a ReLU.
    """
    steps: list[Layer | FusedConv] = []
    for layer in layers:
        steps.append(layer)
        if isinstance(layer, Conv) and layer.groups == 1:
            # Zero channels widen an image's three to what a kernel needs.
            channels = max(shape[2], backend.MIN_CHANNELS)
            window = layer.size, layer.stride, layer.padding
            conv_shape = ConvShape(batch, *shape[:2], channels, layer.features, *window, groups)
            if backend.supports(conv_shape):
                match steps[-3:]:
                    case [Norm() as norm, Act(), _] if is_relu and channels == shape[2]:
                        steps[-3:] = [FusedConv(norm, layer, conv_shape)]
                    case _:
                        steps[-1] = FusedConv(None, layer, conv_shape)
        shape = compute_output_shape(layer, shape)
    return tuple(steps)
