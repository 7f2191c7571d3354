"""ResNet-50 in PyTorch, channels-last, fed by a DataLoader."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.case import Case, Runner, get_scratch_directory, write_photographs
from benchmarks.input_rate import iterate_data_loader
from benchmarks.torch_peer import DEVICE, compile_model, make_activation, make_conv, make_runner


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrowed = make_conv(inputs, width, 1), make_activation(width)
        middle = make_conv(width, width, 3, stride), make_activation(width)
        self.branch = nn.Sequential(
            *narrowed, *middle, make_conv(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
        )
        self.skip = nn.Sequential()
        if inputs != 4 * width:
            self.skip.extend([make_conv(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)])

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.skip(x))


def start(case: Case) -> Runner:
    units, inputs = [], 64
    for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
        for index in range(count):
            units.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    stem = make_conv(3, 64, 7, 2), make_activation(64), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
    model = nn.Sequential(*stem, *units, *head).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(
        model.parameters(), 0.01, 0.9, weight_decay=1e-4, nesterov=True, fused=True
    )
    batches = iterate_data_loader(write_photographs(get_scratch_directory(), 256), case.batch)

    def loss_fn(pixels: Tensor, labels: Tensor) -> Tensor:
        flip = torch.rand(case.batch, 1, 1, 1, device=DEVICE) < 0.5
        images = (torch.where(flip, pixels.flip(2), pixels).float() - 128) / 64
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=case.precision == "bfloat16"):
            return functional.cross_entropy(model(images.permute(0, 3, 1, 2)), labels)

    forward = compile_model(case, loss_fn, units)

    def run(steps: int) -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = forward(*(tensor.to(DEVICE, non_blocking=True) for tensor in next(batches)))
            loss.backward()
            optimizer.step()
        return loss.item()

    return make_runner(run, model)
