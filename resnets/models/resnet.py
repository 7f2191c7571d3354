"""Lays out the residual networks (He et al. 2016a, §3.3 and §4.2; 2016b, §4 and appendix)."""

from dataclasses import dataclass

from resnets.models import depths
from resnets.models.orderings import ACT, BN, Ordering, Steps
from resnets.models.spec import (
    Act,
    Conv,
    CustomBranch,
    Dense,
    GlobalPool,
    Layers,
    MaxPool,
    Norm,
    Stage,
    Unit,
    ZeroPad,
)

BOTTLENECK_EXPANSION = 4


@dataclass(frozen=True)
class ResNetLayout:
    """`widening` is an option of He et al. 2016a, or "conv1x1" for 2016b's Figure 2(e).

    `unit_counts` and `channels` give each stage's units and their inner channels.
    """

    unit_counts: tuple[int, ...]
    channels: tuple[int, ...]
    stem_channels: int
    unit: str
    ordering: Ordering
    widening: str
    classes: int
    bn_before_activation: bool = True
    centered_padding: bool = False
    imagenet: bool = False
    stride_on_3x3: bool = False
    padded_pool: bool = False
    has_norm: bool = True
    has_custom_branch: bool = False

    def stem(self) -> Layers:
        features, steps = self.stem_channels, self._make_steps((BN, ACT), "")
        if not self.imagenet:
            return (Conv("conv", features, 3, padding=1), *steps)
        pool = MaxPool("pool", 3, 2, int(self.padded_pool))
        return (Conv("conv", features, 7, 2, padding=3), *steps, pool)

    def stages(self) -> tuple[Stage, ...]:
        inputs, stages = self.stem_channels, []
        for index, (inner, count) in enumerate(zip(self.channels, self.unit_counts, strict=True)):
            outputs = inner * (BOTTLENECK_EXPANSION if self.unit == "bottleneck" else 1)
            first = self._make_unit(
                inputs, inner, outputs, 2 if index else 1, follows_stem=index == 0
            )
            rest = self._make_unit(outputs, inner, outputs, 1, follows_stem=False)
            stages.append(Stage(f"stage{index + 1}", first, rest, count - 1))
            inputs = outputs
        return tuple(stages)

    def head(self) -> Layers:
        final = self._make_steps(self.ordering.final, "")
        return (*final, GlobalPool("pool"), Dense("dense", self.classes))

    def _make_branch(self, inner: int, outputs: int, stride: int) -> Layers:
        if self.has_custom_branch:
            after = self._make_steps(self.ordering.after_conv, "_branch")
            return (CustomBranch("branch", outputs, stride), *after)
        sizes = depths.KERNEL_SIZES[self.unit]
        branch: Layers = ()
        for number, size in enumerate(sizes, start=1):
            last = number == len(sizes)
            features = outputs if last else inner
            strided = number == (2 if self.stride_on_3x3 else 1)
            conv = Conv(f"conv{number}", features, size, stride if strided else 1, size // 2)
            steps = self.ordering.after_conv if last else self.ordering.between
            branch += (conv, *self._make_steps(steps, str(number)))
        return branch

    def _make_unit(
        self, inputs: int, inner: int, outputs: int, stride: int, follows_stem: bool
    ) -> Unit:
        branch = self._make_branch(inner, outputs, stride)
        # The stem's BN and activation are the first unit's pre-activation, seen by both paths.
        before = () if follows_stem else self._make_steps(self.ordering.before, "0")
        after = self._make_steps(self.ordering.after_add, "_sum")
        reshapes = inputs != outputs or stride != 1
        projection, norm = Conv("conv_skip", outputs, 1, stride), self._make_steps((BN,), "_skip")
        if self.widening == "project_all" or (self.widening == "project" and reshapes):
            # A projection takes the pre-activated input, and ends in BN if the branch does.
            norm = norm if BN in self.ordering.after_conv else ()
            return Unit(before, branch, (projection, *norm), after, stride, outputs)
        skip: Layers = ()
        if self.widening == "conv1x1":
            skip = (projection, *norm)
        elif reshapes:
            skip = (ZeroPad("pad", outputs, stride, self.centered_padding),)
        return Unit((), before + branch, skip, after, stride, outputs)

    def _make_steps(self, steps: Steps, suffix: str) -> Layers:
        if not self.has_norm or (steps == (BN, ACT) and not self.bn_before_activation):
            steps = (ACT,) if ACT in steps else ()
        return tuple(Norm(f"norm{suffix}") if s == BN else Act(f"act{suffix}") for s in steps)
