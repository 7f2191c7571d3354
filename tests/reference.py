"""The papers' networks in float64 NumPy, unit by unit. Shares no code with the package."""

import jax
import numpy as np


def conv(x, p, stride=1, padding=None):
    size = p["kernel"].shape[0]
    pad = size // 2 if padding is None else padding
    x = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))
    return np.einsum("nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], p["kernel"]) + p.get(
        "bias", 0
    )


def batch_norm(x, p, groups):
    parts = np.split(x, groups)
    normal = [(g - g.mean((0, 1, 2))) / np.sqrt(g.var((0, 1, 2)) + 1e-5) for g in parts]
    return np.concatenate(normal) * p["scale"] + p["bias"]


def activation(x, p, name, form=None):
    def elu(z):
        return np.where(z >= 0, z, np.expm1(np.minimum(z, 0)))

    if name == "pelu":
        y = elu(x / p["b"] if form.startswith("div") else x * p["b"])
        return y / p["a"] if form.endswith("div") else y * p["a"]
    if name == "elu":
        return elu(x)
    slope = p["slope"] if name == "prelu" else {"relu": 0, "leaky_relu": 1 / 3}[name]
    return np.where(x > 0, x, slope * x)


def join(m, p, x, skip, branch, stride):
    """He et al. 2016b, Table 1. Dropout as at test time."""
    if m.shortcut.endswith("gate"):
        g = 1 / (1 + np.exp(-conv(x, p["shortcut"]["gate"], stride)))
        return (1 - g) * skip + (g if m.shortcut == "exclusive_gate" else 1) * branch
    if m.shortcut == "scaled":
        return m.shortcut_scale * skip + m.branch_scale * branch
    if m.shortcut == "dropout":
        return (1 if m.inverted_dropout else 1 - m.shortcut_dropout) * skip + branch
    return branch if m.shortcut == "none" else skip + branch


def resnet(m, params, images, groups):
    """Logits under batch statistics, for the resolved model settings `m`."""

    def bn(x, p, site):
        return batch_norm(x, p[f"norm{site}"], groups)

    def act(x, p, site):
        return activation(x, p.get(f"act{site}"), m.activation, m.pelu_form)

    def bn_act(x, p, site):
        return act(bn(x, p, site) if m.bn_before_activation else x, p, site)

    def same(x, p, site):
        return x

    # He et al. 2016b, Figure 4: before the branch, at its end, after the add, after the last unit.
    before, end, after, final = {
        "original": (same, bn, act, same),
        "bn_after_add": (same, same, bn_act, same),
        "relu_before_add": (same, bn_act, same, same),
        "relu_preact": (act, bn, same, act),
        "full_preact": (bn_act, same, same, bn_act),
        "no_post_activation": (same, bn, same, bn_act),
    }[m.ordering]
    convs = {"single": 1, "basic": 2, "bottleneck": 3}[m.unit]

    x = bn_act(conv(images, params["stem"]["conv"]), params["stem"], "")
    for s, count in enumerate(m.stages or [(m.depth - 2) // (3 * convs)] * 3):
        stage = params[f"stage{s + 1}"]
        for i in range(count):
            p = jax.tree.map(lambda a, i=i: a[i - 1], stage["rest"]) if i else stage["first"]
            stride = 2 if s and not i else 1
            z = before(x, p, 0) if s or i else x
            branch = conv(z, p["conv1"], stride)
            for n in range(1, convs):
                branch = conv(bn_act(branch, p, n), p[f"conv{n + 1}"])
            branch = end(branch, p, convs)
            widens = branch.shape != x.shape
            if m.shortcut == "conv1x1":
                skip = bn(conv(x, p["conv_skip"], stride), p, "_skip")
            elif m.widening == "project_all" or (m.widening == "project" and widens):
                x, skip = z, conv(z, p["conv_skip"], stride)
                if m.ordering not in ("bn_after_add", "full_preact"):
                    skip = bn(skip, p, "_skip")
            else:
                skip = np.zeros_like(branch)
                skip[..., : x.shape[-1]] = x[:, ::stride, ::stride]
            x = after(join(m, p, x, skip, branch, stride), p, "_sum")
    head = params["head"]
    return final(x, head, "").mean((1, 2)) @ head["dense"]["kernel"] + head["dense"]["bias"]


def all_cnn(base, variant, params, x):
    """Springenberg et al. 2015, Tables 1 and 2, at test time."""

    def layer(x, name, stride=1, padding=None):
        return np.maximum(conv(x, (params["stem"] | params["head"])[name], stride, padding), 0)

    for block in 1, 2:
        convs = 1 if base == "A" else 2
        for n in range(1, convs + 1):
            x = layer(x, f"conv{block}_{n}", 2 if variant == "strided" and n == convs else 1)
        if variant in ("conv_pool", "all_cnn"):
            x = layer(x, f"conv{block}_extra", 2 if variant == "all_cnn" else 1)
        if variant in ("base", "conv_pool"):
            starts = range(0, x.shape[1], 2)
            pooled = [[x[:, i : i + 3, j : j + 3].max((1, 2)) for j in starts] for i in starts]
            x = np.moveaxis(pooled, 2, 0)
    return layer(layer(layer(x, "conv3_1", padding=0), "conv3_2"), "conv_classes").mean((1, 2))


def cross_entropy(logits, labels, smoothing=0.0):
    log_p = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    true_log_p = log_p[np.arange(len(labels)), labels]
    return -((1 - smoothing) * true_log_p + smoothing * log_p.mean(1)).mean()


def to_float64(tree):
    return jax.tree.map(lambda a: np.asarray(a, np.float64), tree)


def slope_along(function, point, direction, step=1e-7):
    def moved(sign):
        return function(jax.tree.map(lambda p, d: p + sign * step * d, point, direction))

    return (moved(1) - moved(-1)) / (2 * step)


def dot(left, right):
    return sum(jax.tree.leaves(jax.tree.map(np.vdot, to_float64(left), to_float64(right))))
