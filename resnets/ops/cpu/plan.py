"""How a convolution is divided into chunks, blocks and tiles, and the layout of its scratch memory.

A chunk is one thread's share of a BN group. It goes through its items a block at a time. An item is
an image or, for a 1×1 convolution of stride 1, a pixel. A tile is the output pixels that one row
of the matrix products gives: 4×4 under Winograd's algorithm, and otherwise one.
"""

import itertools
import math

from resnets.ops.cpu import winograd
from resnets.ops.cpu.compiler import Target
from resnets.ops.fused_conv import ConvShape

_MAX_CHUNKS, _MIN_IMAGES_PER_CHUNK = 32, 2


class Plan:
    """`cpu_count` sets the number of chunks, and so the order of sums."""

    def __init__(self, shape: ConvShape, target: Target, cpu_count: int) -> None:
        self.shape, self.target, self.lanes = shape, target, target.lanes
        self.in_channels, self.out_channels = shape.in_channels, shape.out_channels
        self.height, self.width = shape.height, shape.width
        self.out_height, self.out_width = shape.output_shape[1:3]
        self.items_per_group = images = shape.batch // shape.groups
        chunks_per_group = math.ceil(min(cpu_count, _MAX_CHUNKS) / shape.groups)
        self.chunks_per_group = max(1, min(chunks_per_group, images // _MIN_IMAGES_PER_CHUNK))
        self.chunk_count = shape.groups * self.chunks_per_group

        self.is_pointwise = (shape.size, shape.stride, shape.padding) == (1, 1, 0)
        self.is_winograd = (shape.size, shape.stride) == (3, 1) and self.out_height >= 4
        if self.is_pointwise:
            self.items_per_group *= self.height * self.width
            self.height = self.width = self.out_height = self.out_width = 1
        self.in_size = self.height * self.width * self.in_channels
        self.out_size = self.out_height * self.out_width * self.out_channels
        self.kernel_size = shape.size**2 * self.in_channels * self.out_channels
        self._plan_tiles()
        self._plan_scratch()

    def _plan_tiles(self) -> None:
        shape = self.shape
        self.tile_side = winograd.TILE_SIDE if self.is_winograd else 1
        self.patch_side = winograd.PATCH_SIDE if self.is_winograd else shape.size
        self.plane_count = self.patch_side**2 if self.is_winograd else 1
        self.depth = self.in_channels * (1 if self.is_winograd else shape.size**2)
        self.tile_rows = math.ceil(self.out_height / self.tile_side)
        self.tile_columns = math.ceil(self.out_width / self.tile_side)
        self.tiles_per_item = self.tile_rows * self.tile_columns
        # Few tiles at a time stay in the cache. Weights that do not fit it need many to be reused.
        has_large_weights = self.plane_count * self.depth * self.out_channels > 200_000
        self.max_tiles = (16 if self.is_winograd else 64) * (4 if has_large_weights else 1)
        self.items_per_block = max(1, self.max_tiles // self.tiles_per_item)
        tile_step = self.tile_side * shape.stride
        self.padded_height, self.padded_width = (
            max((tiles - 1) * tile_step + self.patch_side, side + shape.padding)
            for tiles, side in ((self.tile_rows, self.height), (self.tile_columns, self.width))
        )

    def get_row_stride(self, columns: int) -> int:
        """Rows that lie a large power of two apart would compete for the same cache sets."""
        return columns + (16 if columns % 128 == 0 else 0)

    def _plan_scratch(self) -> None:
        self.v_row, self.m_row = map(self.get_row_stride, (self.depth, self.out_channels))
        # One more cache line a plane, for the same reason.
        self.v_plane = self.max_tiles * self.v_row + 16
        self.m_plane = self.max_tiles * self.m_row + 16
        self.u_plane = max(self.depth * self.m_row, self.out_channels * self.v_row) + 16
        pixels = self.items_per_block * self.padded_height * self.padded_width
        self.staged_size = 0 if self.is_pointwise else pixels * self.in_channels
        # z is the activated, padded input. v, u and m are Lavin and Gray's V, U and M = V·U.
        sizes = {
            "affine": 2 * self.in_channels,
            "sums": 2 * max(self.in_channels, self.out_channels),
            "z": self.staged_size,
            "dz": self.staged_size,
            "v": self.plane_count * self.v_plane,
            "m": self.plane_count * self.m_plane,
            "u": self.plane_count * self.u_plane,
            "du": self.plane_count * self.u_plane,
            "dkernel": self.kernel_size,
        }
        *offsets, self.scratch_size = itertools.accumulate(sizes.values(), initial=0)
        self.scratch_offsets = dict(zip(sizes, offsets, strict=True))

    def get_chunk_start(self, part: int) -> int:
        """Returns the index in its group of a chunk's first item."""
        return part * self.items_per_group // self.chunks_per_group
