"""The pre-activation ResNet in plain Flax: unrolled, one jitted step a call."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training import train_state

from benchmarks.case import CLASSES, Case, Runner, get_jax_peak_bytes, make_random_images


class PreActResNet(nn.Module):
    case: Case

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dtype = jnp.dtype(self.case.precision)
        he_normal = nn.initializers.variance_scaling(2, "fan_out", "normal")

        def conv(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            return nn.Conv(
                features,
                (size, size),
                stride,
                size // 2,
                use_bias=False,
                kernel_init=he_normal,
                dtype=dtype,
            )(x)

        def activate(x: jax.Array) -> jax.Array:
            return nn.relu(nn.BatchNorm(False, momentum=0.9, dtype=dtype)(x))

        x = activate(conv(x, 16, 3))
        for index, (inputs, width, outputs, stride) in enumerate(self.case.units()):
            z = activate(x) if index else x
            if self.case.bottleneck:
                if inputs != outputs:
                    x = conv(z, outputs, 1, stride)
                z = activate(conv(activate(conv(z, width, 1, stride)), width, 3))
                x = x + conv(z, outputs, 1)
            else:
                if inputs != outputs:
                    x = jnp.pad(x[:, ::2, ::2], ((0, 0), (0, 0), (0, 0), (0, outputs - inputs)))
                x = x + conv(activate(conv(z, width, 3, stride)), outputs, 3)
        return nn.Dense(CLASSES)(activate(x).mean((1, 2)))


class State(train_state.TrainState):
    batch_stats: dict


def start(case: Case) -> Runner:
    model = PreActResNet(case)
    images, labels = map(jnp.asarray, make_random_images())
    variables = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    optimizer = optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(0.01, momentum=0.9))
    state = State.create(apply_fn=model.apply, tx=optimizer, **variables)
    state = state.replace(step=jnp.zeros((), jnp.int32))  # A Python 0 would compile twice.

    def crop_and_flip(image: jax.Array, corner: jax.Array, flip: jax.Array) -> jax.Array:
        padded = jnp.pad(image, ((4, 4), (4, 4), (0, 0)))
        crop = jax.lax.dynamic_slice(padded, (corner[0], corner[1], 0), image.shape)
        return jnp.where(flip, crop[:, ::-1], crop)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: State, images: jax.Array, labels: jax.Array) -> tuple[State, jax.Array]:
        keys = jax.random.split(jax.random.key(state.step), 3)
        indices = jax.random.randint(keys[0], (case.batch,), 0, len(labels))
        batch = jax.vmap(crop_and_flip)(
            (images[indices].astype(jnp.float32) - 128) / 64,
            jax.random.randint(keys[1], (case.batch, 2), 0, 9),
            jax.random.bernoulli(keys[2], shape=(case.batch,)),
        )

        def loss_fn(params: dict) -> tuple[jax.Array, dict]:
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, updated = model.apply(variables, batch, mutable="batch_stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels[indices])
            return losses.mean(), updated

        (loss, updated), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **updated), loss

    def run(steps: int) -> float:
        nonlocal state
        for _ in range(steps):
            state, loss = step(state, images, labels)
        jax.block_until_ready(state)
        return float(loss)

    return Runner(run, sum(p.size for p in jax.tree.leaves(state.params)), get_jax_peak_bytes)
