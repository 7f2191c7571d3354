"""Times a step of every family beside the identity net's: python -m benchmarks.families"""

import argparse
import statistics
from typing import Any

import resnets
from benchmarks import product
from benchmarks.worker import choose_step_count, time_steps
from resnets.models.orderings import ORDERINGS
from resnets.training import devices

ROUNDS, SECONDS_PER_ROUND = 3, 1.0
_SHORTCUTS = ["none", "scaled", "exclusive_gate", "shortcut_gate", "conv1x1", "dropout"]


def list_variants() -> dict[str, tuple[str, dict[str, Any]]]:
    """A shipped config and overrides for each label."""
    with_bn = {"model.bn_before_activation": True}
    return {
        **{name: ("cifar_preact", {"model.ordering": name}) for name in ORDERINGS},
        **{name: ("cifar_resnet", {"model.shortcut": name}) for name in _SHORTCUTS},
        **{name: ("cifar_preact", {"model.unit": name}) for name in ("single", "bottleneck")},
        "depth 26": ("cifar_preact", {"model.depth": 26}),
        "depth 47": ("cifar_preact", {"model.depth": 47}),
        "batch 32": ("cifar_preact", {"train.batch_size": 32}),
        "batch 134": ("cifar_preact", {"train.batch_size": 134}),
        "batch 1,000": ("cifar_preact", {"train.batch_size": 1000}),
        "CIFAR-100": ("cifar_preact", {"data.name": "cifar100"}),
        "width ×4": ("cifar_preact", {"model.width": 4}),
        "depth 10,010, batch 4": ("cifar_preact", {"model.depth": 10_010, "train.batch_size": 4}),
        "pelu": ("cifar_pelu", {}),
        "elu": ("cifar_pelu", {"model.activation": "elu"}),
        "bn pelu": ("cifar_pelu", with_bn),
        "bn prelu": ("cifar_pelu", {"model.activation": "prelu", **with_bn}),
        "caffe": ("cifar_caffe", {}),
        "All-CNN-C": ("cifar_all_cnn", {}),
        "ConvPool-CNN-C": ("cifar_all_cnn", {"model.variant": "conv_pool"}),
        "Model A": ("cifar_all_cnn", {"model.variant": "base", "model.base": "A"}),
        "Strided-CNN-B": ("cifar_all_cnn", {"model.variant": "strided", "model.base": "B"}),
        "Large All-CNN, batch 4": ("cifar_large_all_cnn", {"train.batch_size": 4}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=20, help="must suit every unit: 18n+2")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the labels to run")
    arguments = parser.parse_args()

    def start_runner(name: str, overrides: dict[str, Any]) -> tuple[Any, int, int]:
        config = resnets.load_config(name, {"train.batch_size": arguments.batch, **overrides})
        config.train.learning_rate = 1e-3  # Noise for data must not make any net diverge.
        if config.model.family == "resnet" and "model.depth" not in overrides:
            config.model.depth = arguments.depth
        runner = product.make_runner(
            product.make_noise_trainer(config, devices.get_native_precision())
        )
        runner.run(1)
        steps = choose_step_count(runner, SECONDS_PER_ROUND)
        return runner, steps, resnets.summary(config)["multiply_adds"] * config.train.batch_size

    identity, identity_steps, identity_work = start_runner("cifar_preact", {})
    print(f"{devices.describe_devices()}; depth {arguments.depth}; batch {arguments.batch}")
    print("cost: time per multiply-add, over that of the identity net timed in turn with it\n")
    print(f"{'':24}{'ms/step':>9}{'multiply-adds':>18}{'cost':>7}")
    for label, variant in list_variants().items():
        if any(word in label for word in arguments.only):
            runner, steps, work = start_runner(*variant)
            pairs = [
                (time_steps(runner, steps), time_steps(identity, identity_steps))
                for _ in range(ROUNDS)
            ]
            seconds = statistics.median(variant_time for variant_time, _ in pairs)
            cost = (
                statistics.median(
                    variant_time / identity_time for variant_time, identity_time in pairs
                )
                * identity_work
                / work
            )
            print(f"{label:24}{seconds * 1e3:>9,.1f}{work:>18,}{cost:>7.2f}", flush=True)


if __name__ == "__main__":
    main()
