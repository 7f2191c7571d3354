"""Emits a matrix product in register tiles, with prefetches spread over its inner loop."""

import itertools
import math
from typing import NamedTuple

from resnets.ops.cpu.compiler import Target
from resnets.ops.cpu.vector_ir import Index, Pointer, Variable, loop

MAX_TILE_ROWS, DEPTH_UNROLL = 16, 4
_FLOATS_PER_CACHE_LINE = 16


class Matrix(NamedTuple):
    """Element (i, j) is at i × `row_stride` + j × `column_stride`."""

    pointer: Pointer
    row_stride: int
    column_stride: int = 1

    def transpose(self) -> "Matrix":
        return Matrix(self.pointer, self.column_stride, self.row_stride)


class Prefetcher:
    """Fetches `regions`, each a pointer and a length, in the course of `multiply_adds`."""

    def __init__(self, regions: list[tuple[Pointer, int]], multiply_adds: int) -> None:
        self._regions, self._multiply_adds = regions, multiply_adds
        self._offsets = [Variable(0) for _ in regions]

    def advance(self, multiply_adds: int) -> None:
        for (pointer, length), offset in zip(self._regions, self._offsets, strict=True):
            floats = math.ceil(length * multiply_adds / self._multiply_adds)
            for line in range(0, floats, _FLOATS_PER_CACHE_LINE):
                pointer.prefetch(offset.get() + line)
            offset.add(floats)


def emit_matmul(
    target: Target,
    left: Matrix,
    right: Matrix,
    output: Matrix,
    sizes: tuple[Index, Index, int],
    prefetcher: Prefetcher,
    accumulate: bool = False,
) -> None:
    """Emits output (+)= left · right, for `sizes` of (rows, depth, columns).

    Only `left` may be transposed. Rows that are not constant are rounded up to a divisor of
    `MAX_TILE_ROWS`, and the depth to `DEPTH_UNROLL`.
    """
    (rows, depth, columns), lanes = sizes, target.lanes
    vectors = max(n for n in range(1, target.accumulators // 6 + 1) if columns // lanes % n == 0)
    tile_rows = min(MAX_TILE_ROWS, 2 ** int(math.log2(target.accumulators // vectors)))
    if isinstance(rows, int):
        tile_rows = math.gcd(tile_rows, rows)
    cells = list(itertools.product(range(tile_rows), range(0, vectors * lanes, lanes)))
    for column in loop(columns, vectors * lanes):
        for row in loop(rows, tile_rows):
            corner = output.pointer + (row * output.row_stride + column)
            sums = {
                (i, j): Variable(corner[i * output.row_stride + j] if accumulate else 0.0)
                for i, j in cells
            }
            for k in loop(depth, DEPTH_UNROLL):
                prefetcher.advance(len(cells) * lanes * DEPTH_UNROLL)
                a = left.pointer + (row * left.row_stride + k * left.column_stride)
                b = right.pointer + (k * right.row_stride + column)
                for step in range(DEPTH_UNROLL):
                    vectors_of_b = {j: b[step * right.row_stride + j] for _, j in cells[:vectors]}
                    for i in range(tile_rows):
                        factor = a.broadcast(i * left.row_stride + step * left.column_stride)
                        for j, vector in vectors_of_b.items():
                            sums[i, j].add(factor * vector)
            for i, j in cells:
                corner[i * output.row_stride + j] = sums[i, j].get()
