"""Emits what both kernels share: loops over blocks and tiles, and the gather."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from resnets.ops.cpu import winograd
from resnets.ops.cpu.matmul import Prefetcher
from resnets.ops.cpu.plan import Plan
from resnets.ops.cpu.vector_ir import Index, Pointer, Value, if_all_less, loop, minimum
from resnets.ops.moments import EPSILON

_MAX_PREFETCHED_FLOATS = 2**17  # More would evict the current block from L2.


class Block(NamedTuple):
    first_item: Value
    item_count: Value


class Tile(NamedTuple):
    row_index: Index  # In the matrices v and m.
    patch_offset: Index  # In z.
    output_offset: Index  # In y.
    output_row: Index
    output_column: Index


def get_scratch(plan: Plan, buffers: dict[str, Pointer], chunk: Index, name: str) -> Pointer:
    return buffers["scratch"] + (chunk * plan.scratch_size + plan.scratch_offsets[name])


def load_norm(plan: Plan, buffers: dict[str, Pointer], group: Index, channel: Index) -> Any:
    """Returns BN's mean, 1/σ and γ/σ."""
    moments = buffers["x_moments"] + (group * 2 * plan.in_channels + channel)
    inverse_std = 1 / (moments[plan.in_channels] + EPSILON).sqrt()
    gamma = buffers["scale"][buffers["index"].load_int32() * plan.in_channels + channel]
    return moments[0], inverse_std, gamma * inverse_std


class Chunk:
    """One thread's share of a BN group."""

    def __init__(self, plan: Plan, index: Value, buffers: dict[str, Pointer]) -> None:
        self.plan, self.buffers, self.has_norm = plan, buffers, "scale" in buffers
        self.group, part = index // plan.chunks_per_group, index % plan.chunks_per_group
        self.start, self.stop = (
            self.group * plan.items_per_group + plan.get_chunk_start(part + n)  # type: ignore[arg-type]
            for n in (0, 1)
        )
        self.scratch = {n: get_scratch(plan, buffers, index, n) for n in plan.scratch_offsets}
        unit = buffers["index"].load_int32()
        self.kernel = buffers["kernel"] + unit * plan.kernel_size
        self.fill_with_zeros(self.scratch["z"], plan.staged_size)
        if self.has_norm:
            for c in loop(plan.in_channels, plan.lanes):
                mean, _, scale = load_norm(plan, buffers, self.group, c)
                shift = buffers["bias"][unit * plan.in_channels + c] - mean * scale
                self.scratch["affine"][c] = scale
                self.scratch["affine"][plan.in_channels + c] = shift

    def fill_with_zeros(self, pointer: Pointer, length: Index) -> None:
        for offset in loop(length, self.plan.lanes):
            pointer[offset] = 0.0

    def load_affine(self, channel: Index) -> tuple[Value, Value]:
        affine = self.scratch["affine"] + channel
        return affine[0], affine[self.plan.in_channels]

    def pack_weights(self, kernel: Pointer, rows: int, columns: int) -> None:
        """Fills u from `kernel`, which has one matrix [rows, columns] or, for Winograd, nine."""
        plan = self.plan
        for row in loop(rows):
            for column in loop(columns, plan.lanes):
                source = kernel + (row * columns + column)
                u = self.scratch["u"] + (row * plan.get_row_stride(columns) + column)
                if not plan.is_winograd:
                    u[0] = source[0]
                    continue
                for i, j, value in winograd.apply_to_both_axes(
                    winograd.transform_kernel, 3, lambda i, j: source[(3 * i + j) * rows * columns]
                ):
                    u[(6 * i + j) * plan.u_plane] = value

    def iterate_blocks(self) -> Iterator[Block]:
        """Yields each block, once its activated input is in z or, if pointwise, in v."""
        plan = self.plan
        staged = self.scratch["v" if plan.is_pointwise else "z"]
        for first_item in loop(self.stop, plan.items_per_block, self.start):
            block = Block(first_item, minimum(self.stop - first_item, plan.items_per_block))
            for x_offset, staged_offset in self.iterate_pixels(block):
                for c in loop(plan.in_channels, plan.lanes * self.count_unrolled(plan.in_channels)):
                    for lane in range(
                        0, plan.lanes * self.count_unrolled(plan.in_channels), plan.lanes
                    ):
                        z = self.buffers["x"][x_offset + c + lane]
                        if self.has_norm:
                            scale, shift = self.load_affine(c + lane)
                            z = z * scale + shift
                            z = z.where_positive(z)
                        staged[staged_offset + c + lane] = z
            yield block

    def count_unrolled(self, channels: int) -> int:
        return max(n for n in (1, 2, 3, 4) if channels // self.plan.lanes % n == 0)

    def iterate_pixels(self, block: Block) -> Iterator[tuple[Index, Index]]:
        """Yields each input pixel's offset in x, and in its staged copy."""
        plan, padding, channels = self.plan, self.plan.shape.padding, self.plan.in_channels
        for item in loop(block.item_count):
            x_item = (block.first_item + item) * plan.in_size
            if plan.is_pointwise:
                yield x_item, item * plan.v_row
                continue
            for row in loop(plan.height):
                x_row = x_item + row * plan.width * channels
                staged_row = (item * plan.padded_height + row + padding) * plan.padded_width
                for offset in loop(plan.width * channels, channels):
                    yield x_row + offset, (staged_row + padding) * channels + offset

    def iterate_tile_groups(self, block: Block) -> Iterator[tuple[Index, Value]]:
        """Yields the first tile and the tile count of each group, once its patches are in v."""
        plan, total = self.plan, block.item_count * self.plan.tiles_per_item
        for first_tile in loop(plan.items_per_block * plan.tiles_per_item, plan.max_tiles):
            tile_count = minimum(total - first_tile, plan.max_tiles)
            if not plan.is_pointwise:
                for tile in self.iterate_tiles(block, first_tile, tile_count):
                    self._gather_patch(tile)
            yield first_tile, tile_count

    def iterate_tiles(self, block: Block, first_tile: Index, tile_count: Value) -> Iterator[Tile]:
        plan, stride = self.plan, self.plan.shape.stride
        for index in loop(tile_count):
            item = (index + first_tile) // plan.tiles_per_item
            row = (index + first_tile) // plan.tile_columns % plan.tile_rows * plan.tile_side
            column = (index + first_tile) % plan.tile_columns * plan.tile_side
            patch = (item * plan.padded_height + row * stride) * plan.padded_width + column * stride
            pixel = ((block.first_item + item) * plan.out_height + row) * plan.out_width + column
            yield Tile(index, patch * plan.in_channels, pixel * plan.out_channels, row, column)

    def get_patch_offset(self, i: int, j: int) -> int:
        return (i * self.plan.padded_width + j) * self.plan.in_channels

    def _gather_patch(self, tile: Tile) -> None:
        plan = self.plan
        for c in loop(plan.in_channels, plan.lanes):
            z = self.scratch["z"] + (tile.patch_offset + c)
            v = self.scratch["v"] + (tile.row_index * plan.v_row + c)
            if plan.is_winograd:
                for i, j, value in winograd.apply_to_both_axes(
                    winograd.transform_input, 6, lambda i, j: z[self.get_patch_offset(i, j)]
                ):
                    v[(6 * i + j) * plan.v_plane] = value
            else:
                for tap, (i, j) in enumerate(itertools.product(range(plan.patch_side), repeat=2)):
                    v[tap * plan.in_channels] = z[self.get_patch_offset(i, j)]

    @contextlib.contextmanager
    def if_inside(self, tile: Tile, i: int, j: int) -> Iterator[int]:
        """Guards pixel (i, j) of a tile that may overhang the output, and yields its offset."""
        plan = self.plan
        axes = (tile.output_row, i, plan.out_height), (tile.output_column, j, plan.out_width)
        bounds = [(start + n, side) for start, n, side in axes if n >= side % plan.tile_side > 0]
        with if_all_less(bounds):
            yield (i * plan.out_width + j) * plan.out_channels

    def make_prefetcher(
        self, block: Block, inputs: list[str], outputs: list[str], product_count: int
    ) -> Prefetcher:
        """Fetches the next block of the buffers that have the shapes of x and of y."""
        plan, items = self.plan, self.plan.items_per_block
        sizes = dict.fromkeys(inputs, plan.in_size) | dict.fromkeys(outputs, plan.out_size)
        regions = [
            (self.buffers[name] + (block.first_item + items) * size, items * size)
            for name, size in sizes.items()
            if name in self.buffers and items * size <= _MAX_PREFETCHED_FLOATS
        ]
        rows = product_count * plan.plane_count * items * plan.tiles_per_item
        return Prefetcher(regions, rows * plan.depth * plan.out_channels)
