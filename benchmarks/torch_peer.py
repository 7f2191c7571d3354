"""The pre-activation ResNet in PyTorch: channels-last, with data and augmentation on the device."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.case import CLASSES, Case, Runner, make_random_images

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.benchmark = True


def make_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


def make_activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


class Unit(nn.Module):
    def __init__(self, shape: tuple[int, int, int, int], bottleneck: bool, first: bool) -> None:
        super().__init__()
        inputs, width, outputs, stride = shape
        self.before = nn.Identity() if first else make_activation(inputs)
        self.extra = outputs - inputs
        self.projection = (
            make_conv(inputs, outputs, 1, stride) if bottleneck and self.extra else None
        )
        size = 1 if bottleneck else 3
        middle = [make_conv(width, width, 3), make_activation(width)] if bottleneck else []
        self.branch = nn.Sequential(
            make_conv(inputs, width, size, stride),
            make_activation(width),
            *middle,
            make_conv(width, outputs, size),
        )

    def forward(self, x: Tensor) -> Tensor:
        z = self.before(x)
        if self.projection is not None:
            x = self.projection(z)
        elif self.extra:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.extra))
        return self.branch(z) + x  # The sum takes its first operand's layout.


def compile_model(case: Case, loss_fn: Callable, units: list[nn.Module]) -> Callable:
    """By unit, equal units share their code, and compile time does not grow with depth."""
    if case.mode.startswith("compiled by unit"):
        torch._dynamo.config.recompile_limit = 64
        for unit in units:
            unit.compile(dynamic=False)
    elif case.mode.startswith("compiled"):
        return torch.compile(loss_fn)
    return loss_fn


def make_runner(run: Callable[[int], float], model: nn.Module) -> Runner:
    peak = torch.cuda.max_memory_allocated if DEVICE.type == "cuda" else lambda: 0
    return Runner(run, sum(p.numel() for p in model.parameters()), peak)


def start(case: Case) -> Runner:
    shapes = list(case.units())
    channels = shapes[-1][2]
    model = nn.Sequential(
        make_conv(3, 16, 3),
        make_activation(16),
        *(Unit(shape, case.bottleneck, index == 0) for index, shape in enumerate(shapes)),
        make_activation(channels),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(channels, CLASSES),
    ).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    images, labels = (torch.from_numpy(array).to(DEVICE) for array in make_random_images())
    labels, pixels = labels.long(), torch.arange(32, device=DEVICE)
    examples = torch.arange(case.batch, device=DEVICE)[:, None, None]

    def loss_fn(batch: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=case.precision == "bfloat16"):
            return functional.cross_entropy(model(batch), targets)

    forward = compile_model(case, loss_fn, [unit for unit in model if isinstance(unit, Unit)])

    def step() -> Tensor:
        indices = torch.randint(len(labels), (case.batch,), device=DEVICE)
        padded = functional.pad((images[indices].float() - 128) / 64, (0, 0, 4, 4, 4, 4))
        rows, columns = torch.randint(9, (2, case.batch, 1), device=DEVICE) + pixels
        flip = torch.rand(case.batch, 1, device=DEVICE) < 0.5
        columns = torch.where(flip, columns.flip(1), columns)
        batch = padded[examples, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
        optimizer.zero_grad()
        loss = forward(batch, labels[indices])
        loss.backward()
        optimizer.step()
        return loss.detach()

    def run(steps: int) -> float:
        for _ in range(steps):
            loss = step()
        return loss.item()

    if not case.mode.endswith("CUDA graph"):
        return make_runner(run, model)

    def compile_step() -> None:
        # Other cases share the GPU now. cuDNN's cache has this flag in its key, so the search for
        # the fastest algorithms waits for the capture, when the GPU is idle.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
            run(1)

    @functools.cache
    def capture_step() -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """The whole step in one graph, after the warm-up on a side stream that capture needs."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run(2)
        torch.cuda.current_stream().wait_stream(side)
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, step()

    def replay(steps: int) -> float:
        graph, loss = capture_step()
        for _ in range(steps):
            graph.replay()
        return loss.item()

    return dataclasses.replace(make_runner(replay, model), compile=compile_step)
