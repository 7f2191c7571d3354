"""Triton kernels for y = conv(relu(batch_norm(x)), weight) + skip, and for its gradient.

Each program handles IMAGES whole images of one BN group. Arrays are NHWC, and weights are HWIO.
A 3×3 kernel first writes its transformed operand to `scratch_ptr`, then reads it back at nine
offsets, so that the transform runs once for each value.
"""

# Triton lets a variable change its type while it compiles: a tuple grows, a float becomes a tensor.
# mypy: disable-error-code="assignment, index"

import triton
import triton.language as tl

from resnets.ops import moments

EPSILON = tl.constexpr(moments.EPSILON)


@triton.jit
def _load_pairs(
    pointer: tl.tensor, group: tl.tensor, COUNT: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loads one group of a [groups, COUNT, 2, CHANNELS] array. Rows past COUNT are zero."""
    rows = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
    pointers = pointer + (group * COUNT + rows) * 2 * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return tl.load(pointers, rows < COUNT, 0.0), tl.load(pointers + CHANNELS, rows < COUNT, 0.0)


@triton.jit
def _merge_parts(
    pointer: tl.tensor, group: tl.tensor, COUNT: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The kernel's form of `moments.merge_parts`."""
    first_mean = tl.load(pointer + group * COUNT * 2 * CHANNELS + tl.arange(0, CHANNELS))
    means, variances = _load_pairs(pointer, group, COUNT, CHANNELS)
    rows = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
    offsets = tl.where(rows < COUNT, means - first_mean[None, :], 0.0)
    mean_offset = tl.sum(offsets, 0) * (1.0 / COUNT)
    variance = tl.sum(variances + offsets * offsets, 0) * (1.0 / COUNT) - mean_offset * mean_offset
    return first_mean + mean_offset, tl.maximum(variance, 0.0, tl.PropagateNan.ALL)


@triton.jit
def _store_pair(
    pointer: tl.tensor, index: tl.tensor, first: tl.tensor, second: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    pointers = pointer + index * 2 * CHANNELS + tl.arange(0, CHANNELS)
    tl.store(pointers, first)
    tl.store(pointers + CHANNELS, second)


@triton.jit
def _tile_offsets(start: tl.tensor, PIXELS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    return (start + tl.arange(0, PIXELS))[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]


@triton.constexpr_function
def _count_taps(first_tap: int, size: int, taps: int) -> int:
    return min(taps, size * size - first_tap)


@triton.jit
def _gather_inputs(
    pointer: tl.tensor, pixels: tl.tensor, FIRST_TAP: tl.constexpr, TAPS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, IN_CHANNELS: tl.constexpr, SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the im2col tile [output pixels, TAPS × input channels]."""
    index = tl.arange(0, TAPS * IN_CHANNELS)
    tap = FIRST_TAP + index // IN_CHANNELS
    row_shift, column_shift = tap // SIZE - SIZE // 2, tap % SIZE - SIZE // 2
    line, column = pixels // (WIDTH // STRIDE) * STRIDE, pixels % (WIDTH // STRIDE) * STRIDE
    rows = (line % HEIGHT)[:, None] + row_shift[None, :]
    columns = column[:, None] + column_shift[None, :]
    inside = (rows >= 0) & (rows < HEIGHT) & (columns >= 0) & (columns < WIDTH)
    shifts = (row_shift * WIDTH + column_shift) * IN_CHANNELS + index % IN_CHANNELS
    return tl.load(
        pointer + ((line * WIDTH + column) * IN_CHANNELS)[:, None] + shifts[None, :], inside, 0.0
    )


@triton.jit
def _gather_gradients(
    pointer: tl.tensor, pixels: tl.tensor, FIRST_TAP: tl.constexpr, TAPS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, OUT_CHANNELS: tl.constexpr, SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns [input pixels, TAPS × output channels], the gradient of each tap's output."""
    index = tl.arange(0, TAPS * OUT_CHANNELS)
    tap = FIRST_TAP + index // OUT_CHANNELS
    row_shift, column_shift = SIZE // 2 - tap // SIZE, SIZE // 2 - tap % SIZE
    rows = (pixels // WIDTH % HEIGHT)[:, None] + row_shift[None, :]
    columns = (pixels % WIDTH)[:, None] + column_shift[None, :]
    inside = (rows >= 0) & (rows < HEIGHT) & (columns >= 0) & (columns < WIDTH)
    if STRIDE == 1:
        shifts = (row_shift * WIDTH + column_shift) * OUT_CHANNELS + index % OUT_CHANNELS
        offsets = (pixels * OUT_CHANNELS)[:, None] + shifts[None, :]
    else:
        inside &= (rows % STRIDE == 0) & (columns % STRIDE == 0)
        lines = ((pixels // WIDTH)[:, None] + row_shift[None, :]) // STRIDE
        offsets = (lines * (WIDTH // STRIDE) + columns // STRIDE) * OUT_CHANNELS
        offsets += (index % OUT_CHANNELS)[None, :]
    return tl.load(pointer + offsets, inside, 0.0)


@triton.jit
def _activate(
    x: tl.tensor, scale: tl.tensor, shift: tl.tensor, NORMALIZE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if NORMALIZE:
        x = tl.maximum(x.to(tl.float32) * scale[None, :] + shift[None, :], 0.0, tl.PropagateNan.ALL)
    return x.to(DTYPE)


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor, x_moments_ptr: tl.tensor, gamma_ptr: tl.tensor, beta_ptr: tl.tensor,
    weight_ptr: tl.tensor, index_ptr: tl.tensor, skip_ptr: tl.tensor, y_ptr: tl.tensor,
    y_moments_ptr: tl.tensor, statistics_ptr: tl.tensor, scratch_ptr: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr, IMAGES: tl.constexpr,
    PROGRAMS_PER_GROUP: tl.constexpr, PARTIAL_COUNT: tl.constexpr, BLOCK: tl.constexpr,
    TAPS: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes the mean and variance of y for each program, and of x for each BN group."""
    IN_PIXELS: tl.constexpr = IMAGES * HEIGHT * WIDTH
    OUT_PIXELS: tl.constexpr = IN_PIXELS // (STRIDE * STRIDE)
    NORMALIZE: tl.constexpr = gamma_ptr is not None
    DTYPE: tl.constexpr = weight_ptr.dtype.element_ty
    program = tl.program_id(0)
    x_ptr += program * IN_PIXELS * IN_CHANNELS
    unit = tl.load(index_ptr)
    weight_ptr += unit * (SIZE * SIZE * IN_CHANNELS * OUT_CHANNELS)

    # No load moves past a barrier, so independent loads are issued together, ahead of their use.
    weights = ()
    for tap in tl.static_range(0, SIZE * SIZE, TAPS):
        weights += (
            tl.load(
                weight_ptr
                + _tile_offsets(
                    tap * IN_CHANNELS, _count_taps(tap, SIZE, TAPS) * IN_CHANNELS, OUT_CHANNELS
                )
            ),
        )
    if SIZE > 1:
        image = _tile_offsets(0, HEIGHT * WIDTH, IN_CHANNELS)
        first_image = tl.load(x_ptr + image)

    scale, shift = 1.0, 0.0
    if NORMALIZE:
        group = program // PROGRAMS_PER_GROUP
        gamma = tl.load(gamma_ptr + unit * IN_CHANNELS + tl.arange(0, IN_CHANNELS))
        beta = tl.load(beta_ptr + unit * IN_CHANNELS + tl.arange(0, IN_CHANNELS))
        mean, variance = _merge_parts(x_moments_ptr, group, PARTIAL_COUNT, IN_CHANNELS)
        scale = gamma * tl.rsqrt(variance + EPSILON)
        shift = beta - mean * scale
        if program % PROGRAMS_PER_GROUP == 0:
            _store_pair(statistics_ptr, group, mean, variance, IN_CHANNELS)

    if SIZE > 1:
        scratch_ptr += program * IN_PIXELS * IN_CHANNELS
        tl.store(scratch_ptr + image, _activate(first_image, scale, shift, NORMALIZE, DTYPE))
        for start in range(image.numel, IN_PIXELS * IN_CHANNELS, image.numel):
            tl.store(
                scratch_ptr + start + image,
                _activate(tl.load(x_ptr + start + image), scale, shift, NORMALIZE, DTYPE),
            )
        tl.debug_barrier()

    y_mean = tl.zeros((BLOCK, OUT_CHANNELS), tl.float32)
    y_squares = tl.zeros((BLOCK, OUT_CHANNELS), tl.float32)
    for start in tl.range(0, OUT_PIXELS, BLOCK, num_stages=STAGES):
        pixels = start + tl.arange(0, BLOCK)
        offsets = _tile_offsets(program * OUT_PIXELS + start, BLOCK, OUT_CHANNELS)
        if skip_ptr is not None:
            skip = tl.load(skip_ptr + offsets)
        if SIZE > 1:
            inputs = ()
            for tap in tl.static_range(0, SIZE * SIZE, TAPS):
                inputs += (_gather_inputs(
                    scratch_ptr, pixels, tap, _count_taps(tap, SIZE, TAPS),
                    HEIGHT, WIDTH, IN_CHANNELS, SIZE, STRIDE,
                ),)  # fmt: skip
        else:
            x = _gather_inputs(x_ptr, pixels, 0, 1, HEIGHT, WIDTH, IN_CHANNELS, SIZE, STRIDE)
            inputs = (_activate(x, scale, shift, NORMALIZE, DTYPE),)
        y = tl.zeros((BLOCK, OUT_CHANNELS), tl.float32)
        for index in tl.static_range(len(weights)):
            y = tl.dot(inputs[index], weights[index], y)
        if skip_ptr is not None:
            y += skip.to(tl.float32)
        rounded = y.to(y_ptr.dtype.element_ty)
        tl.store(y_ptr + offsets, rounded)
        # Welford 1962, for each position of the tile.
        deviation = rounded.to(tl.float32) - y_mean
        y_mean += deviation * (1.0 / (start // BLOCK + 1))
        y_squares += deviation * (rounded.to(tl.float32) - y_mean)
    program_mean = tl.sum(y_mean, 0) * (1.0 / BLOCK)
    y_mean -= program_mean[None, :]
    program_variance = tl.sum(y_squares + (OUT_PIXELS // BLOCK) * y_mean * y_mean, 0) * (
        1.0 / OUT_PIXELS
    )
    _store_pair(y_moments_ptr, program, program_mean, program_variance, OUT_CHANNELS)


@triton.jit
def _load_gradient(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, offsets: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    dy = tl.load(dy_ptr + offsets)
    y = dy
    if y_ptr is not None:
        y = tl.load(y_ptr + offsets)
    return dy, y


@triton.jit
def _total_gradient(
    dy: tl.tensor, y: tl.tensor, dskip_ptr: tl.tensor, offsets: tl.tensor, intercept: tl.tensor,
    slope: tl.tensor, HAS_MOMENTS: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds to dy the gradient through y's moments. The sum is also the skip's gradient."""
    if HAS_MOMENTS:
        dy = dy.to(tl.float32) + intercept[None, :] + slope[None, :] * y.to(tl.float32)
    if dskip_ptr is not None:
        tl.store(dskip_ptr + offsets, dy)
    return dy.to(DTYPE)


@triton.constexpr_function
def _count_splits(rows: int, splits: int) -> int:
    """A weight gradient with few rows cannot occupy every warp, so the warps split the pixels."""
    return splits if rows < 64 else 1


@triton.jit
def _zero_weight_gradient(
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    if _count_splits(ROWS, SPLITS) > 1:
        zeros = tl.zeros((SPLITS, ROWS, COLUMNS), tl.float32)
    else:
        zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    return zeros


@triton.jit
def _load_transposed_weight(
    weight_ptr: tl.tensor, FIRST_TAP: tl.constexpr, TAPS: tl.constexpr, IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns [TAPS × output channels, input channels]."""
    index = tl.arange(0, TAPS * OUT_CHANNELS)
    tap_offsets = (FIRST_TAP + index // OUT_CHANNELS) * IN_CHANNELS * OUT_CHANNELS
    return tl.load(
        weight_ptr
        + (tap_offsets + index % OUT_CHANNELS)[:, None]
        + tl.arange(0, IN_CHANNELS)[None, :] * OUT_CHANNELS
    )


@triton.jit
def _backward_taps(
    dz: tl.tensor, dweight: tl.tensor, gradients: tl.tensor, z: tl.tensor, weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """One tile of shifted gradients serves both the input's gradient and the weight's."""
    dz = tl.dot(gradients, weight, dz)
    if len(dweight.shape) == 3:
        SPLITS: tl.constexpr = dweight.shape[0]
        split_gradients = gradients.reshape(SPLITS, z.shape[0] // SPLITS, gradients.shape[1])
        split_z = z.reshape(SPLITS, z.shape[0] // SPLITS, z.shape[1])
        dweight = tl.dot(split_gradients.permute(0, 2, 1), split_z, dweight)
    else:
        dweight = tl.dot(gradients.T, z, dweight)
    return dz, dweight


@triton.jit
def _store_weight_gradient(pointer: tl.tensor, first_row: tl.tensor, dweight: tl.tensor) -> None:
    total = tl.sum(dweight, 0) if len(dweight.shape) == 3 else dweight
    tl.store(pointer + _tile_offsets(first_row, total.shape[0], total.shape[1]), total)


@triton.jit
def backward_kernel(
    x_ptr: tl.tensor, statistics_ptr: tl.tensor, gamma_ptr: tl.tensor, beta_ptr: tl.tensor,
    weight_ptr: tl.tensor, index_ptr: tl.tensor, y_ptr: tl.tensor, dy_ptr: tl.tensor,
    dy_moments_ptr: tl.tensor, dx_copy_ptr: tl.tensor, dx_ptr: tl.tensor, dx_moments_ptr: tl.tensor,
    dparameters_ptr: tl.tensor, dskip_ptr: tl.tensor, scratch_ptr: tl.tensor, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, IN_CHANNELS: tl.constexpr, OUT_CHANNELS: tl.constexpr, SIZE: tl.constexpr,
    STRIDE: tl.constexpr, IMAGES: tl.constexpr, PROGRAMS_PER_GROUP: tl.constexpr,
    PARTIAL_COUNT: tl.constexpr, BLOCK: tl.constexpr, TAPS: tl.constexpr, STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program's row of `dparameters_ptr` is [taps × output channels + 2, input channels].

    Its last two rows are the gradients of gamma and beta.
    """
    TAP_COUNT: tl.constexpr = SIZE * SIZE
    IN_PIXELS: tl.constexpr = IMAGES * HEIGHT * WIDTH
    OUT_PIXELS: tl.constexpr = IN_PIXELS // (STRIDE * STRIDE)
    NORMALIZE: tl.constexpr = gamma_ptr is not None
    DTYPE: tl.constexpr = weight_ptr.dtype.element_ty
    program = tl.program_id(0)
    group = program // PROGRAMS_PER_GROUP
    channels = tl.arange(0, IN_CHANNELS)
    HAS_MOMENTS: tl.constexpr = dy_moments_ptr is not None
    unit = tl.load(index_ptr)
    weight_ptr += unit * (TAP_COUNT * IN_CHANNELS * OUT_CHANNELS)
    dparameters_ptr += program * (TAP_COUNT * OUT_CHANNELS + 2) * IN_CHANNELS

    weights = ()
    for tap in tl.static_range(0, TAP_COUNT, TAPS):
        weights += (
            _load_transposed_weight(
                weight_ptr, tap, _count_taps(tap, SIZE, TAPS), IN_CHANNELS, OUT_CHANNELS
            ),
        )
    if scratch_ptr is not None:
        first_tile = _tile_offsets(
            program * OUT_PIXELS, min(OUT_PIXELS // IMAGES, 16384 // OUT_CHANNELS), OUT_CHANNELS
        )
        first_dy, first_y = _load_gradient(dy_ptr, y_ptr, first_tile)

    scale, shift = 1.0, 0.0
    if NORMALIZE:
        mean = tl.load(statistics_ptr + group * 2 * IN_CHANNELS + channels)
        inverse_std = tl.rsqrt(
            tl.load(statistics_ptr + (group * 2 + 1) * IN_CHANNELS + channels) + EPSILON
        )
        scale = tl.load(gamma_ptr + unit * IN_CHANNELS + channels) * inverse_std
        shift = tl.load(beta_ptr + unit * IN_CHANNELS + channels) - mean * scale
    intercept, slope = 0.0, 0.0
    if HAS_MOMENTS:
        intercepts, slopes = _load_pairs(dy_moments_ptr, group, PARTIAL_COUNT, OUT_CHANNELS)
        intercept, slope = tl.sum(intercepts, 0), tl.sum(slopes, 0)

    if scratch_ptr is not None:
        tl.store(
            scratch_ptr + first_tile,
            _total_gradient(
                first_dy, first_y, dskip_ptr, first_tile, intercept, slope, HAS_MOMENTS, DTYPE
            ),
        )
        for start in range(first_tile.numel, OUT_PIXELS * OUT_CHANNELS, first_tile.numel):
            tile = first_tile + start
            tile_dy, tile_y = _load_gradient(dy_ptr, y_ptr, tile)
            tl.store(
                scratch_ptr + tile,
                _total_gradient(
                    tile_dy, tile_y, dskip_ptr, tile, intercept, slope, HAS_MOMENTS, DTYPE
                ),
            )
        scratch_ptr += program * OUT_PIXELS * OUT_CHANNELS
        tl.debug_barrier()

    dweights = ()
    if IN_PIXELS > BLOCK:
        for tap in tl.static_range(0, TAP_COUNT, TAPS):
            dweights += (
                _zero_weight_gradient(
                    _count_taps(tap, SIZE, TAPS) * OUT_CHANNELS, IN_CHANNELS, SPLITS
                ),
            )
    dz_total = tl.zeros((BLOCK, IN_CHANNELS), tl.float32)
    dz_x_total = tl.zeros((BLOCK, IN_CHANNELS), tl.float32)
    for start in tl.range(0, IN_PIXELS, BLOCK, num_stages=STAGES):
        pixels = start + tl.arange(0, BLOCK)
        offsets = _tile_offsets(program * IN_PIXELS + start, BLOCK, IN_CHANNELS)
        x = tl.load(x_ptr + offsets)
        if dx_copy_ptr is not None:
            dx_copy = tl.load(dx_copy_ptr + offsets)
        if scratch_ptr is not None:
            gradients = ()
            for tap in tl.static_range(0, TAP_COUNT, TAPS):
                gradients += (_gather_gradients(
                    scratch_ptr, pixels, tap, _count_taps(tap, SIZE, TAPS),
                    HEIGHT, WIDTH, OUT_CHANNELS, SIZE, STRIDE,
                ),)  # fmt: skip
        else:
            dy_offsets = _tile_offsets(program * OUT_PIXELS + start, BLOCK, OUT_CHANNELS)
            dy, y = _load_gradient(dy_ptr, y_ptr, dy_offsets)
            gradients = (
                _total_gradient(dy, y, dskip_ptr, dy_offsets, intercept, slope, HAS_MOMENTS, DTYPE),
            )
        z = _activate(x, scale, shift, NORMALIZE, DTYPE)
        dz = tl.zeros((BLOCK, IN_CHANNELS), tl.float32)
        updated = ()
        for index in tl.static_range(len(weights)):
            if IN_PIXELS > BLOCK:
                dz, dweight = _backward_taps(
                    dz, dweights[index], gradients[index], z, weights[index]
                )
                updated += (dweight,)
            else:
                dweight = _zero_weight_gradient(weights[index].shape[0], IN_CHANNELS, SPLITS)
                dz, dweight = _backward_taps(dz, dweight, gradients[index], z, weights[index])
                _store_weight_gradient(dparameters_ptr, index * TAPS * OUT_CHANNELS, dweight)
        dweights = updated
        if NORMALIZE:
            # A NaN passes, so that divergence stays visible.
            dz = tl.where(x.to(tl.float32) * scale[None, :] + shift[None, :] <= 0, 0.0, dz)
            dz_total += dz
            dz_x_total += dz * (x.to(tl.float32) - mean[None, :])
            dz *= scale[None, :]
        if dx_copy_ptr is not None:
            dz += dx_copy.to(tl.float32)
        tl.store(dx_ptr + offsets, dz)

    if IN_PIXELS > BLOCK:
        for tap in tl.static_range(0, TAP_COUNT, TAPS):
            _store_weight_gradient(dparameters_ptr, tap * OUT_CHANNELS, dweights[tap // TAPS])
    dgamma = tl.zeros((IN_CHANNELS,), tl.float32)
    dbeta = tl.zeros((IN_CHANNELS,), tl.float32)
    if NORMALIZE:
        # Ioffe and Szegedy 2015, §3, continued from the mean and the variance to c₀ + c₁·x.
        dgamma, dbeta = tl.sum(dz_x_total, 0) * inverse_std, tl.sum(dz_total, 0)
        dvariance = -0.5 * scale * inverse_std * dgamma
        dmean = -scale * dbeta - 2 * mean * dvariance
        RECIPROCAL: tl.constexpr = 1.0 / (IN_PIXELS * PROGRAMS_PER_GROUP)
        _store_pair(
            dx_moments_ptr, program, dmean * RECIPROCAL, 2 * dvariance * RECIPROCAL, IN_CHANNELS
        )
    _store_pair(
        dparameters_ptr + TAP_COUNT * OUT_CHANNELS * IN_CHANNELS, 0, dgamma, dbeta, IN_CHANNELS
    )


@triton.jit
def reduce_kernel(
    dparameters_ptr: tl.tensor, dweight_ptr: tl.tensor, dgamma_ptr: tl.tensor, dbeta_ptr: tl.tensor,
    PROGRAM_COUNT: tl.constexpr, IN_CHANNELS: tl.constexpr, OUT_CHANNELS: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up `backward_kernel`'s rows, in a fixed order, into the HWIO gradient and BN's two."""
    WEIGHT_SIZE: tl.constexpr = SIZE * SIZE * OUT_CHANNELS * IN_CHANNELS
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.arange(0, triton.next_power_of_2(PROGRAM_COUNT))[:, None]
    inside = (rows < PROGRAM_COUNT) & (index < WEIGHT_SIZE + 2 * IN_CHANNELS)[None, :]
    partials = tl.load(
        dparameters_ptr + rows * (WEIGHT_SIZE + 2 * IN_CHANNELS) + index[None, :], inside, 0.0
    )
    total = tl.sum(partials.to(tl.float32), 0)
    row, channel = index // IN_CHANNELS, index % IN_CHANNELS
    offsets = (row // OUT_CHANNELS * IN_CHANNELS + channel) * OUT_CHANNELS + row % OUT_CHANNELS
    tl.store(dweight_ptr + offsets, total, index < WEIGHT_SIZE)
    tl.store(dgamma_ptr + channel, total, row == SIZE * SIZE * OUT_CHANNELS)
    tl.store(dbeta_ptr + channel, total, row == SIZE * SIZE * OUT_CHANNELS + 1)
