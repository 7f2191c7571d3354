"""Emits the backward kernel, which is the transpose of the forward one."""

import itertools
from typing import Any

from resnets.ops.cpu import winograd
from resnets.ops.cpu.chunk import Block, Chunk, Tile, get_scratch, load_norm
from resnets.ops.cpu.matmul import DEPTH_UNROLL, Matrix, emit_matmul
from resnets.ops.cpu.plan import Plan
from resnets.ops.cpu.vector_ir import Index, Pointer, Value, Variable, loop


def run_chunk(plan: Plan, index: Value, buffers: dict[str, Pointer]) -> None:
    chunk = Chunk(plan, index, buffers)
    scratch = chunk.scratch
    _transpose_kernel(chunk, scratch["dkernel"])  # That buffer is free until the end.
    chunk.pack_weights(scratch["dkernel"], plan.out_channels, plan.depth)
    chunk.fill_with_zeros(scratch["sums"], 2 * plan.in_channels)
    chunk.fill_with_zeros(scratch["dz"], plan.staged_size)
    chunk.fill_with_zeros(scratch["du"], plan.plane_count * plan.u_plane)
    for block in chunk.iterate_blocks():
        prefetcher = chunk.make_prefetcher(block, ["x", "dx"], ["y", "dy"], product_count=2)
        for first_tile, tile_count in chunk.iterate_tile_groups(block):
            for tile in chunk.iterate_tiles(block, first_tile, tile_count):
                _gather_output_gradient(chunk, tile)
            for plane in loop(plan.plane_count):
                v = Matrix(scratch["v"] + plane * plan.v_plane, plan.v_row)
                dm = Matrix(scratch["m"] + plane * plan.m_plane, plan.m_row)
                du = Matrix(scratch["du"] + plane * plan.u_plane, plan.m_row)
                u_transposed = Matrix(scratch["u"] + plane * plan.u_plane, plan.v_row)
                # The sum over tiles is unrolled, and so reads a few rows past the last.
                unused_rows = (tile_count * (DEPTH_UNROLL - 1)) % DEPTH_UNROLL
                for pointer, row_stride, _ in v, dm:
                    chunk.fill_with_zeros(
                        pointer + tile_count * row_stride, unused_rows * row_stride
                    )
                sizes: Any = plan.depth, tile_count, plan.out_channels
                emit_matmul(plan.target, v.transpose(), dm, du, sizes, prefetcher, accumulate=True)
                sizes = tile_count, plan.out_channels, plan.depth
                emit_matmul(plan.target, dm, u_transposed, v, sizes, prefetcher)
            if not plan.is_pointwise:
                for tile in chunk.iterate_tiles(block, first_tile, tile_count):
                    _scatter_patch_gradient(chunk, tile)
        _store_input_gradient(chunk, block)
    _unpack_kernel_gradient(chunk)


def _transpose_kernel(chunk: Chunk, transposed: Pointer) -> None:
    rows, columns = chunk.plan.depth, chunk.plan.out_channels
    for matrix in loop(chunk.plan.kernel_size, rows * columns):
        for first_row in loop(rows, chunk.plan.lanes):
            for column in loop(columns):
                source = chunk.kernel + (matrix + first_row * columns + column)
                for row in range(chunk.plan.lanes):
                    offset = matrix + column * rows + first_row + row
                    transposed.copy_float(offset, source + row * columns)


def _gather_output_gradient(chunk: Chunk, tile: Tile) -> None:
    """Adds to dy what reaches y through its moments. The sum is also the skip's gradient."""
    plan, buffers = chunk.plan, chunk.buffers

    def read_pixel(c: Index, i: int, j: int) -> Value:
        total = Variable(0.0)
        with chunk.if_inside(tile, i, j) as pixel_offset:
            offset = tile.output_offset + c + pixel_offset
            total.set(buffers["dy"][offset])
            if "dy_moments" in buffers:
                total.add(intercept + slope * buffers["y"][offset])
            if "dskip" in buffers:
                buffers["dskip"][offset] = total.get()
        return total.get()

    for c in loop(plan.out_channels, plan.lanes):
        if "dy_moments" in buffers:
            coefficients = buffers["dy_moments"] + (chunk.group * 2 * plan.out_channels + c)
            intercept, slope = coefficients[0], coefficients[plan.out_channels]
        dm = chunk.scratch["m"] + (tile.row_index * plan.m_row + c)
        if plan.is_winograd:
            for i, j, value in winograd.apply_to_both_axes(
                winograd.transpose_output, 4, lambda i, j: read_pixel(c, i, j)
            ):
                dm[(6 * i + j) * plan.m_plane] = value
        else:
            dm[0] = read_pixel(c, 0, 0)


def _scatter_patch_gradient(chunk: Chunk, tile: Tile) -> None:
    plan = chunk.plan
    for c in loop(plan.in_channels, plan.lanes):
        dz = chunk.scratch["dz"] + (tile.patch_offset + c)
        dv = chunk.scratch["v"] + (tile.row_index * plan.v_row + c)
        if plan.is_winograd:
            pixels = winograd.apply_to_both_axes(
                winograd.transpose_input, 6, lambda i, j: dv[(6 * i + j) * plan.v_plane]
            )
        else:
            taps = enumerate(itertools.product(range(plan.patch_side), repeat=2))
            pixels = ((i, j, dv[tap * plan.in_channels]) for tap, (i, j) in taps)
        for i, j, value in pixels:
            dz[chunk.get_patch_offset(i, j)] += value


def _store_input_gradient(chunk: Chunk, block: Block) -> None:
    """Takes dz back through the ReLU and BN's affine map, and sums dz and dz·(x − μ)."""
    plan, buffers, sums = chunk.plan, chunk.buffers, chunk.scratch["sums"]
    staged = chunk.scratch["v" if plan.is_pointwise else "dz"]
    lanes = range(0, plan.lanes * chunk.count_unrolled(plan.in_channels), plan.lanes)
    for c in loop(plan.in_channels, lanes.stop):
        totals = {lane: (Variable(0.0), Variable(0.0)) for lane in lanes}
        if chunk.has_norm:
            means = buffers["x_moments"] + (chunk.group * 2 * plan.in_channels + c)
            norms = {lane: (means[lane], *chunk.load_affine(c + lane)) for lane in lanes}
        for x_offset, staged_offset in chunk.iterate_pixels(block):
            for lane in lanes:
                offset, gradient = x_offset + c + lane, staged[staged_offset + c + lane]
                if not plan.is_pointwise:
                    staged[staged_offset + c + lane] = 0.0
                if chunk.has_norm:
                    x, (mean, scale, shift) = buffers["x"][offset], norms[lane]
                    gradient = gradient.where_positive(x * scale + shift)
                    totals[lane][0].add(gradient)
                    totals[lane][1].add(gradient * (x - mean))
                    gradient *= scale
                if "dx_copy" in buffers:
                    gradient += buffers["dx_copy"][offset]
                buffers["dx"][offset] = gradient
        for lane, (total, centered_total) in totals.items():
            sums[c + lane] += total.get()
            sums[plan.in_channels + c + lane] += centered_total.get()


def _unpack_kernel_gradient(chunk: Chunk) -> None:
    plan = chunk.plan
    for row in loop(plan.depth):
        for column in loop(plan.out_channels, plan.lanes):
            du = chunk.scratch["du"] + (row * plan.m_row + column)
            dkernel = chunk.scratch["dkernel"] + (row * plan.out_channels + column)
            if not plan.is_winograd:
                dkernel[0] = du[0]
                continue
            for i, j, value in winograd.apply_to_both_axes(
                winograd.transpose_kernel, 6, lambda i, j: du[(6 * i + j) * plan.u_plane]
            ):
                dkernel[(3 * i + j) * plan.depth * plan.out_channels] = value


def finish(plan: Plan, buffers: dict[str, Pointer]) -> None:
    """Adds up the chunks' gradients, in a fixed order."""

    def sum_chunks(name: str, offset: Index, first: Index, count: int) -> Value:
        total = Variable(0.0)
        for chunk in loop(count):
            total.add(get_scratch(plan, buffers, first + chunk, name)[offset])
        return total.get()

    for offset in loop(plan.kernel_size, plan.lanes):
        buffers["dkernel"][offset] = sum_chunks("dkernel", offset, 0, plan.chunk_count)
    if "scale" not in buffers:
        return
    channels, parts = plan.in_channels, plan.chunks_per_group
    pixel_count = plan.items_per_group * plan.height * plan.width
    for c in loop(channels, plan.lanes):
        buffers["dscale"][c] = buffers["dbias"][c] = 0.0
        for group in loop(plan.shape.groups):
            # Ioffe and Szegedy 2015, §3, continued from the mean and the variance to c₀ + c₁·x.
            mean, inverse_std, scale = load_norm(plan, buffers, group, c)
            dbias = sum_chunks("sums", c, group * parts, parts)
            dscale = sum_chunks("sums", channels + c, group * parts, parts) * inverse_std
            slope = scale * inverse_std * dscale * (-1 / pixel_count)
            dx_moments = buffers["dx_moments"] + (group * 2 * channels + c)
            dx_moments[0] = scale * dbias * (-1 / pixel_count) - mean * slope
            dx_moments[channels] = slope
            buffers["dscale"][c] += dscale
            buffers["dbias"][c] += dbias
