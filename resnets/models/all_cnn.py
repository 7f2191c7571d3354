"""Lays out the networks of Springenberg et al. 2015, Striving for Simplicity."""

from resnets.models.spec import (
    Act,
    Conv,
    Dense,
    Dropout,
    GlobalPool,
    Layers,
    MaxPool,
    scale_width,
)

# Table 1: the kernel sizes in each of a base model's two blocks.
_BLOCK_SIZES = {"A": (5,), "B": (5, 1), "C": (3, 3)}


def _make_conv(suffix: str, features: int, size: int, stride: int = 1, padding: int = 0) -> Layers:
    return Conv(f"conv{suffix}", features, size, stride, padding), Act(f"act{suffix}")


def _make_head(classes: int) -> Layers:
    # From a bias of 0, the ReLU soon switches whole classes off, and no gradient revives them.
    conv = Conv("conv_classes", classes, 1, initial_bias=1.0)
    return conv, Act("act_classes"), GlobalPool("pool")


def make_small_layers(base: str, variant: str, classes: int, width: float) -> tuple[Layers, Layers]:
    """Returns the body and the head of a network of Tables 1 and 2."""
    body: Layers = (Dropout("dropout0", 0.2),)
    for block, channels in enumerate((96, 192), start=1):
        features, sizes = scale_width(channels, width), _BLOCK_SIZES[base]
        for number, size in enumerate(sizes, start=1):
            stride = 2 if variant == "strided" and number == len(sizes) else 1
            body += _make_conv(f"{block}_{number}", features, size, stride, size // 2)
        if variant in ("conv_pool", "all_cnn"):
            body += _make_conv(f"{block}_extra", features, 3, 2 if variant == "all_cnn" else 1, 1)
        if variant in ("base", "conv_pool"):
            body += (MaxPool(f"pool{block}", 3, 2),)
        body += (Dropout(f"dropout{block}", 0.5),)
    body += _make_conv("3_1", features, 3) + _make_conv("3_2", features, 1)
    return body, _make_head(classes)


def make_large_layers(classes: int, width: float) -> tuple[Layers, Layers]:
    """Large All-CNN, whose unpadded 2×2 convolutions take 126×126 pixels down to one."""

    def make_dropout_conv(suffix: str, rate: float, features: int, size: int) -> Layers:
        dropout = (Dropout(f"dropout{suffix}", rate),) if rate else ()
        return dropout + _make_conv(suffix, features, size)

    body: Layers = ()
    for block in range(1, 6):
        features, rate = scale_width(320 * block, width), (block - 1) / 10
        body += make_dropout_conv(f"{block}_1", rate, features, 2) + make_dropout_conv(
            f"{block}_2", rate, features, 2
        )
        body += _make_conv(f"{block}_3", features, 2, stride=2)
    features = scale_width(1920, width)
    body += make_dropout_conv("6_1", 0.5, features, 2) + make_dropout_conv("6_2", 0.5, features, 1)
    return body, (GlobalPool("pool"), Dense("dense", classes))


def make_imagenet_layers(classes: int, width: float) -> tuple[Layers, Layers]:
    """The paper's ImageNet network, with the padding of neon's port."""
    # Each block's width, and its first convolution's size, stride and padding.
    blocks = (96, 11, 4, 1), (256, 5, 1, 0), (384, 3, 1, 1), (1024, 3, 1, 1)
    body: Layers = ()
    for block, (channels, *first) in enumerate(blocks, start=1):
        features = scale_width(channels, width)
        if block == len(blocks):
            body += (Dropout("dropout", 0.5),)
        body += _make_conv(f"{block}_1", features, *first) + _make_conv(f"{block}_2", features, 1)
        if block < len(blocks):
            body += _make_conv(f"{block}_3", features, 3, 2, 1)
    return body, _make_head(classes)
