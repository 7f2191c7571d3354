"""The Linen module that runs a `NetworkSpec`."""

import contextlib
import dataclasses
import functools
import html
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from resnets.errors import RunError
from resnets.models.branches import apply_branch
from resnets.models.context import Context, Execution, Features, MicroBatch
from resnets.models.costs import count_costs, format_costs
from resnets.models.fusion import FusedConv
from resnets.models.layers import average_statistics
from resnets.models.sequential import Stack, apply_fused_conv, apply_layers, apply_steps, plan_steps
from resnets.models.shortcuts import Gate, Identity, NoShortcut, Scaled
from resnets.models.signatures import check_output
from resnets.models.spec import CustomBranch, Layers, NetworkSpec, Norm, Stage, Unit
from resnets.models.unit_info import UnitInfo, UnitLayers
from resnets.models.zero_init import zero_last_scale
from resnets.ops import custom_gradients, reference

_KEPT_BY_REMAT = {
    "activations": (custom_gradients.MOMENTS, custom_gradients.CONV_OUTPUT, reference.MASK),
    "units": (custom_gradients.MOMENTS,),
}


class Sequence(nn.Module):
    layers: Layers
    context: Context

    def __call__(self, x: Array) -> Array:
        return self.apply_to_features(Features(x)).x

    @nn.compact
    def apply_to_features(self, features: Features) -> Features:
        return apply_layers(self.layers, features, self.context)


class ResidualUnit(nn.Module):
    """He et al. 2016b, Eq. 1 and 2: y = h(x) + F(x, W), then f(y). Shaped as a `scan` body.

    `stacked_params` are those of the stage's stacked units, the first of which has `first_index`.
    """

    unit: Unit
    context: Context
    stacked_params: Any = None
    first_index: int = 0

    @nn.compact
    def __call__(self, inputs: Any, index: Array) -> tuple[Any, Any]:
        """Returns an array or `Features`, as `inputs` is, and `Stack.statistics`."""
        unit, context = self.unit, self.context
        stack = self.stacked_params and Stack(self.stacked_params, index - self.first_index, {})
        features = inputs if isinstance(inputs, Features) else Features(inputs)
        features = apply_layers(unit.shared, features, context)

        adding_conv = None  # The branch's last convolution, if it also adds the skip path.
        is_zeroed = context.network.zero_init and self.is_initializing()
        with zero_last_scale(self, unit, features.x) if is_zeroed else contextlib.nullcontext():
            if context.network.branch:
                branch, x = self._apply_custom_branch(features, index), features.x
            else:
                steps = plan_steps(unit.branch, features.x, context)
                last = steps[-1]
                if isinstance(last, FusedConv) and type(context.network.shortcut) is Identity:
                    steps, adding_conv = steps[:-1], last
                branch, x = apply_steps(steps, features, context, stack)
        skip = apply_layers(unit.skip, Features(x), context).x
        if adding_conv:
            joined, _ = apply_fused_conv(adding_conv, branch, context, stack, skip)
        else:
            joined = Features(self._join(x, skip, reference.at_least_float32(branch.x), index))

        outputs = apply_layers(unit.after, joined, context)
        carry = self._prepare_carry(outputs) if isinstance(inputs, Features) else outputs.x
        return carry, stack.statistics if stack else {}

    @nn.nowrap
    def _apply_custom_branch(self, features: Features, index: Array) -> Features:
        layers, context = self.unit.branch, self.context
        ((position, site),) = ((n, s) for n, s in enumerate(layers) if isinstance(s, CustomBranch))
        x = apply_layers(layers[:position], features, context).x
        y = context.probe.output(site, apply_branch(self, site, context, index, features.x, x))
        return apply_layers(layers[position + 1 :], Features(y), context)

    @nn.nowrap
    def _join(self, x: Array, skip: Array, branch: Array, index: Array) -> Array:
        context = self.context
        assert context.network.shortcut is not None
        shortcut = context.network.shortcut.copy(name="shortcut")

        def apply_shortcut(context: Context, x: Array, skip: Array, branch: Array) -> Array:
            info = UnitInfo(
                x,
                index,
                context.network.unit_count,
                context.train,
                self.unit.features,
                self.unit.stride,
                lambda: self.make_rng("dropout"),
                UnitLayers(context),
            )
            joined = shortcut(skip, branch, info)
            return check_output("model.shortcut", shortcut, joined, skip.shape)

        branch = context.probe.observe_tensor("branch", branch)
        if type(shortcut) in (Identity, NoShortcut, Scaled, Gate):  # These draw no random values.
            return apply_shortcut(context, x, skip, branch)
        whole = dataclasses.replace(context, micro_batch=None)
        return context.apply_stochastic(functools.partial(apply_shortcut, whole), x, skip, branch)

    @nn.nowrap
    def _prepare_carry(self, features: Features) -> Features:
        """A loop's carry has one structure: with moments exactly if the next unit reads them."""
        context, network = self.context, self.context.network
        starts_with_bn = isinstance(network.stages[0].rest.branch[0], Norm) and not network.norm
        if context.backend and context.batch_statistics and starts_with_bn:
            return context.ensure_moments(features)
        return Features(features.x)


class ResidualStage(nn.Module):
    """After the first unit, depth is an array axis: the number of arrays does not grow with it."""

    stage: Stage
    context: Context
    first_index: int

    @nn.compact
    def __call__(self, features: Features) -> Features:
        stage, execution = self.stage, self.context.execution
        unit: Any = ResidualUnit
        if execution.remat != "none":
            policy = jax.checkpoint_policies.save_only_these_names(*_KEPT_BY_REMAT[execution.remat])
            unit = nn.remat(unit, policy=policy, prevent_cse=False)
        indices = self.first_index + np.arange(1 + stage.repeats, dtype=np.int32)
        features, _ = unit(stage.first, self.context, name="first")(
            features, jnp.asarray(indices[0])
        )
        if stage.repeats:
            units = nn.scan(
                unit,
                variable_axes={True: 0},
                split_rngs={True: True},
                unroll=min(execution.unroll, stage.repeats),
                check_constancy_invariants=False,  # Nothing is broadcast; this saves a trace.
            )
            stack = self._get_stacked_params(), self.first_index + 1
            rest = units(stage.rest, self.context, *stack, name="rest")
            features, statistics = rest(features, indices[1:])
            for (name, value_count), moments in statistics.items():
                running: Any = self.get_variable("batch_stats", "rest")[name]
                mean, variance = jnp.unstack(moments, axis=-2)
                updated = average_statistics(running, mean, variance, value_count)
                self.put_variable("batch_stats", "rest", {name: updated})
        return features

    @nn.nowrap
    def _get_stacked_params(self) -> Any:
        """Returns the stacks for a backend: without gradients, and with kernels in its dtype."""
        if not (backend := self.context.backend) or self.context.network.branch:
            return None
        stacks: Any = jax.lax.stop_gradient(self.get_variable("params", "rest"))
        return jax.tree.map(lambda a: a.astype(backend.DTYPE) if a.ndim == 5 else a, stacks)


class Network(nn.Module):
    """Maps preprocessed NHWC images to logits.

    With `train`, dropout is on and needs a "dropout" key, and BN uses each group's statistics.
    `batch_statistics` overrides the latter, and `frozen_blocks` names the stem, stages or head
    that use their running statistics regardless. Running statistics move only when "batch_stats"
    is mutable.
    """

    description: NetworkSpec
    execution: Execution = Execution()

    @nn.compact
    def __call__(
        self,
        images: Array,
        train: bool = False,
        batch_statistics: bool | None = None,
        micro_batch: MicroBatch | None = None,
        frozen_blocks: tuple[str, ...] = (),
    ) -> Array:
        network = self.description
        if batch_statistics is None:
            batch_statistics = train
        execution = self.execution
        if self.is_initializing():
            execution = dataclasses.replace(execution, backend=None, unroll=1)
        context = Context(network, execution, train, batch_statistics, micro_batch=micro_batch)
        frozen = dataclasses.replace(context, batch_statistics=False)

        def get_context(name: str) -> Context:
            return frozen if name in frozen_blocks else context

        def pass_on(name: str, features: Features) -> Features:
            """A frozen block's moments are those of the whole batch, and not of each BN group."""
            return Features(features.x) if name in frozen_blocks else features

        stem = Sequence(network.stem, get_context("stem"), name="stem")
        features, index = pass_on("stem", stem.apply_to_features(Features(images))), 0
        for stage in network.stages:
            module = ResidualStage(stage, get_context(stage.name), index, name=stage.name)
            features = pass_on(stage.name, module(features))
            index += 1 + stage.repeats
        return (
            Sequence(network.head, get_context("head"), name="head").apply_to_features(features).x
        )

    @nn.nowrap
    def initial_variables(self, key: Array) -> dict[str, Any]:
        """Runs `init` on one blank image as one program, ten times as fast as op by op."""
        if self.description.conventions.init is None:
            raise RunError(
                "That run's model.init is user-defined. Pass the config that sets it: "
                "--config=FILE, or config=... in Python."
            )
        return self._initialize(key)

    @nn.nowrap
    def compute_variable_shapes(self) -> dict[str, Any]:
        """Returns the tree of `initial_variables`, with a shape and a dtype for each array."""
        return jax.eval_shape(lambda: self._initialize(jax.random.key(0)))

    @nn.nowrap
    def _initialize(self, key: Array) -> dict[str, Any]:
        blank = jnp.zeros((1, *self.description.input_shape), jnp.float32)
        init = functools.partial(self.init, mutable=nn.DenyList(["intermediates", "metrics"]))
        if isinstance(key, jax.core.Tracer) or isinstance(blank, jax.core.Tracer):
            return dict(init(key, blank))
        return dict(jax.jit(init, compiler_options=reference.get_run_once_options())(key, blank))

    def __repr__(self) -> str:
        return f"<Network: {self.description.title}>"

    @nn.nowrap
    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(format_costs(count_costs(self)))}</pre>"
