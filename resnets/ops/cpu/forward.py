"""Emits the forward kernel: gather patches, multiply each plane by the weights, scatter tiles."""

import math

from resnets.ops.cpu import winograd
from resnets.ops.cpu.chunk import Block, Chunk, Tile, get_scratch
from resnets.ops.cpu.matmul import Matrix, emit_matmul
from resnets.ops.cpu.plan import Plan
from resnets.ops.cpu.vector_ir import Pointer, Value, Variable, loop, to_vector

_MIN_FLOATS_FOR_HUGE_PAGES = 2**19


def run_chunk(plan: Plan, index: Value, buffers: dict[str, Pointer]) -> None:
    chunk = Chunk(plan, index, buffers)
    v, u, m, sums = (chunk.scratch[name] for name in ("v", "u", "m", "sums"))
    if math.prod(plan.shape.output_shape) >= _MIN_FLOATS_FOR_HUGE_PAGES:
        # XLA maps its scratch memory again at each call, and y is most of it.
        y = buffers["y"] + chunk.start * plan.out_size
        y.request_huge_pages((chunk.stop - chunk.start) * plan.out_size)
    chunk.pack_weights(chunk.kernel, plan.depth, plan.out_channels)
    chunk.fill_with_zeros(sums, 2 * plan.out_channels)
    for block in chunk.iterate_blocks():
        prefetcher = chunk.make_prefetcher(block, ["x"], ["y", "skip"], product_count=1)
        for first_tile, tile_count in chunk.iterate_tile_groups(block):
            for plane in loop(plan.plane_count):
                emit_matmul(
                    plan.target,
                    Matrix(v + plane * plan.v_plane, plan.v_row),
                    Matrix(u + plane * plan.u_plane, plan.m_row),
                    Matrix(m + plane * plan.m_plane, plan.m_row),
                    (tile_count, plan.depth, plan.out_channels),
                    prefetcher,
                )
            for tile in chunk.iterate_tiles(block, first_tile, tile_count):
                _scatter_tile(chunk, tile)
        _accumulate_sums(chunk, block)

    pixel_count = to_vector((chunk.stop - chunk.start) * plan.out_height * plan.out_width)
    for c in loop(plan.out_channels, plan.lanes):
        mean_offset = sums[c] / pixel_count
        variance = sums[plan.out_channels + c] / pixel_count - mean_offset * mean_offset
        sums[c] = buffers["y"][chunk.start * plan.out_size + c] + mean_offset
        sums[plan.out_channels + c] = variance.where_positive(variance)


def _scatter_tile(chunk: Chunk, tile: Tile) -> None:
    plan, buffers = chunk.plan, chunk.buffers
    for c in loop(plan.out_channels, plan.lanes):
        m = chunk.scratch["m"] + (tile.row_index * plan.m_row + c)
        if plan.is_winograd:
            pixels = winograd.apply_to_both_axes(
                winograd.transform_output, 6, lambda i, j: m[(6 * i + j) * plan.m_plane]
            )
        else:
            pixels = iter([(0, 0, m[0])])
        for i, j, value in pixels:
            with chunk.if_inside(tile, i, j) as pixel_offset:
                offset = tile.output_offset + c + pixel_offset
                buffers["y"][offset] = (
                    value + buffers["skip"][offset] if "skip" in buffers else value
                )


def _accumulate_sums(chunk: Chunk, block: Block) -> None:
    """Sums deviations from the chunk's first pixel, and their squares, so a large mean cancels."""
    plan, y, sums = chunk.plan, chunk.buffers["y"], chunk.scratch["sums"]
    lanes = range(0, plan.lanes * chunk.count_unrolled(plan.out_channels), plan.lanes)
    for c in loop(plan.out_channels, lanes.stop):
        pivots = [y[chunk.start * plan.out_size + c + lane] for lane in lanes]
        totals = [(Variable(0.0), Variable(0.0)) for _ in lanes]
        first_pixel = y + (block.first_item * plan.out_size + c)
        for offset in loop(block.item_count * plan.out_size, plan.out_channels):
            for lane, pivot, (total, square_total) in zip(lanes, pivots, totals, strict=True):
                deviation = first_pixel[offset + lane] - pivot
                total.add(deviation)
                square_total.add(deviation * deviation)
        for lane, (total, square_total) in zip(lanes, totals, strict=True):
            sums[c + lane] += total.get()
            sums[plan.out_channels + c + lane] += square_total.get()


def finish(plan: Plan, buffers: dict[str, Pointer]) -> None:
    """Merges the chunks' moments into each group's, by the law of total variance."""
    channels, parts = plan.out_channels, range(plan.chunks_per_group)
    lengths = [plan.get_chunk_start(part + 1) - plan.get_chunk_start(part) for part in parts]
    weights = [length / plan.items_per_group for length in lengths]
    for group in loop(plan.shape.groups):
        for c in loop(channels, plan.lanes):
            moments = [
                get_scratch(plan, buffers, group * len(parts) + p, "sums") + c for p in parts
            ]
            pairs = list(zip(weights, moments, strict=True))
            mean = moments[0][0] + sum((m[0] - moments[0][0]) * weight for weight, m in pairs)
            variance = sum((m[channels] + (m[0] - mean) * (m[0] - mean)) * w for w, m in pairs)
            buffers["y_moments"][group * 2 * channels + c] = mean
            buffers["y_moments"][(group * 2 + 1) * channels + c] = variance
