"""Winograd's F(4×4, 3×3), which needs 36 products for 144 (Lavin and Gray 2016, §4.3, Eq. 15).

Each transform maps a list of values along one axis. Its transpose serves the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

PATCH_SIDE, TILE_SIDE = 6, 4
Values = Sequence[Any]


def transform_input(d: Values) -> Values:
    """Bᵀ·d."""
    e, o, p, q = d[4] - 4 * d[2], d[3] - 4 * d[1], d[4] - d[2], d[3] - d[1]
    return [p - 4 * (d[2] - d[0]), e + o, e - o, p + 2 * q, p - 2 * q, d[5] - d[3] - 4 * q]


def transpose_input(v: Values) -> Values:
    """B·v."""
    p, q, r, s = v[1] + v[2], v[1] - v[2], v[3] + v[4], v[3] - v[4]
    t = v[0] + p
    return [4 * v[0], 4 * (v[5] - q) - 2 * s, p - 5 * t - r, q + 2 * s - 5 * v[5], t + r, v[5]]


def transform_output(m: Values) -> Values:
    """Aᵀ·m."""
    p, q, r, s = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + p + r, q + 2 * s, p + 4 * r, q + 8 * s + m[5]]


def transpose_output(y: Values) -> Values:
    """A·y."""
    e, o, p, q = y[0] + y[2], y[1] + y[3], y[0] + 4 * y[2], y[1] + 4 * y[3]
    return [y[0], e + o, e - o, p + 2 * q, p - 2 * q, y[3]]


def transform_kernel(g: Values) -> Values:
    """G·g."""
    e, p, q = g[0] + g[2], g[0] * (1 / 24) + g[2] * (1 / 6), g[1] * (1 / 12)
    return [g[0] * 0.25, (e + g[1]) * (-1 / 6), (e - g[1]) * (-1 / 6), p + q, p - q, g[2]]


def transpose_kernel(u: Values) -> Values:
    """Gᵀ·u."""
    p, q, r, s = (u[1] + u[2]) * (-1 / 6), (u[1] - u[2]) * (-1 / 6), u[3] + u[4], u[3] - u[4]
    return [u[0] * 0.25 + p + r * (1 / 24), q + s * (1 / 12), p + r * (1 / 6) + u[5]]


def apply_to_both_axes(
    transform: Callable[[Values], Values], side: int, read: Callable[[int, int], Any]
) -> Iterator[tuple[int, int, Any]]:
    """Yields the row, column and value of each output, for a square input of `side`."""
    rows = [transform([read(i, j) for j in range(side)]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(column)):
            yield i, j, value
