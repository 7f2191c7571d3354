"""The layers that the GPU kernels cover, and the tiling of each."""

from typing import NamedTuple


class Tiling(NamedTuple):
    warps: int
    block: int  # Pixels in a tile.
    taps: int = 1  # Kernel positions in one matrix product.
    stages: int = 1  # The depth of Triton's software pipeline.
    splits: int = 1  # Parts of a tile whose weight gradients accumulate apart.


# (side, input channels, output channels, kernel size, stride): (forward, backward).
# `python -m benchmarks.gpu_kernels` prints the fastest rows for a GPU.
TILINGS: dict[tuple[int, ...], tuple[Tiling, Tiling]] = {
    (8, 64, 64, 3, 1): (Tiling(8, 64, 1, 1, 1), Tiling(8, 64, 2, 1, 2)),
    (8, 64, 256, 1, 1): (Tiling(8, 32, 1, 3, 1), Tiling(8, 32, 1, 3, 1)),
    (8, 256, 64, 1, 1): (Tiling(8, 32, 1, 3, 1), Tiling(8, 32, 1, 3, 1)),
    (16, 32, 32, 3, 1): (Tiling(8, 128, 2, 1, 1), Tiling(8, 128, 4, 1, 4)),
    (16, 32, 64, 3, 2): (Tiling(8, 64, 2, 1, 1), Tiling(8, 64, 2, 1, 2)),
    (16, 32, 128, 1, 1): (Tiling(8, 64, 1, 3, 1), Tiling(8, 64, 1, 3, 1)),
    (16, 128, 32, 1, 1): (Tiling(8, 64, 1, 3, 1), Tiling(8, 64, 1, 3, 1)),
    (16, 128, 64, 1, 2): (Tiling(8, 64, 1, 3, 1), Tiling(8, 64, 1, 3, 1)),
    (16, 128, 256, 1, 2): (Tiling(8, 32, 1, 3, 1), Tiling(8, 32, 1, 3, 1)),
    (32, 16, 16, 1, 1): (Tiling(8, 256, 1, 3, 1), Tiling(8, 256, 1, 3, 1)),
    (32, 16, 16, 3, 1): (Tiling(8, 256, 4, 1, 1), Tiling(8, 256, 8, 1, 8)),
    (32, 16, 32, 3, 2): (Tiling(8, 128, 4, 1, 1), Tiling(8, 128, 4, 1, 4)),
    (32, 16, 64, 1, 1): (Tiling(8, 128, 1, 3, 1), Tiling(8, 128, 1, 3, 1)),
    (32, 64, 16, 1, 1): (Tiling(8, 128, 1, 3, 1), Tiling(8, 128, 1, 3, 1)),
    (32, 64, 32, 1, 2): (Tiling(8, 128, 1, 3, 1), Tiling(8, 128, 1, 3, 1)),
    (32, 64, 128, 1, 2): (Tiling(8, 64, 1, 3, 1), Tiling(8, 64, 1, 3, 1)),
}
