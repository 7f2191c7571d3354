"""Trains a small member of each family on CIFAR-10: python -m benchmarks.learning"""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import resnets
from resnets.errors import DivergedError
from resnets.models.orderings import ORDERINGS

Member = tuple[str, dict[str, Any]]  # A shipped config and its overrides.


def make_resnet(name: str, steps: int = 800, **model: Any) -> Member:
    budget = {"model.depth": 8, "train.steps": steps}
    return name, budget | {f"model.{key}": value for key, value in model.items()}


def make_all_cnn(name: str, **model: Any) -> Member:
    """Whitened images make a slow start, so only All-CNN-C itself keeps them."""
    budget: dict[str, Any] = {"model.width": 0.25, "train.steps": 2500}
    if model:
        budget |= {"data.normalize": "channel", "train.learning_rate": 0.02, "train.steps": 2000}
    return name, budget | {f"model.{key}": value for key, value in model.items()}


def list_members() -> dict[str, Member]:
    """Without the rows of He et al. 2016b, Table 1, that fail."""
    shortcuts = "scaled", "shortcut_gate", "conv1x1"
    forms = "div_mul", "div_div", "mul_div", "mul_mul"
    return {
        **{name: make_resnet("cifar_preact", ordering=name) for name in list(ORDERINGS)[:5]},
        **{name: make_resnet("cifar_resnet", shortcut=name) for name in shortcuts},
        # Its gates start almost shut, which leaves three units an almost linear network.
        "exclusive_gate": make_resnet("cifar_resnet", 3000, shortcut="exclusive_gate"),
        "single": make_resnet("cifar_preact", unit="single"),
        "bottleneck": make_resnet("cifar_preact", depth=11),
        **{f"pelu {form}": make_resnet("cifar_pelu", pelu_form=form) for form in forms},
        "elu": make_resnet("cifar_pelu", activation="elu"),
        **{
            f"bn {name}": make_resnet("cifar_pelu", activation=name, bn_before_activation=True)
            for name in ("relu", "prelu", "pelu", "elu")
        },
        "torch": make_resnet("cifar_torch"),
        "caffe": make_resnet("cifar_caffe"),
        "caffe preact": make_resnet("cifar_caffe_preact", depth=11),
        "All-CNN-C": make_all_cnn("cifar_all_cnn"),
        "Model A": make_all_cnn("cifar_all_cnn", base="A", variant="base"),
        "Strided-CNN-B": make_all_cnn("cifar_all_cnn", base="B", variant="strided"),
        "ConvPool-CNN-C": make_all_cnn("cifar_all_cnn", variant="conv_pool"),
        "Large All-CNN": make_all_cnn("cifar_large_all_cnn", width=0.025, dropout=False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="data.dir; by default CIFAR-10 is downloaded")
    parser.add_argument("--workdir", type=Path, default=Path("runs", "learning"))
    parser.add_argument("--only", nargs="+", default=[""], help="words in the labels to run")
    arguments = parser.parse_args()

    shared = {"data.dir": arguments.data, "train.batch_size": 64, "train.eval_every": 10**6}
    print(f"{'':18}{'steps':>7}{'test error':>12}")
    for label, (name, overrides) in list_members().items():
        if any(word in label for word in arguments.only):
            config = resnets.load_config(name, shared | overrides)
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    result = resnets.train(config, arguments.workdir / label.replace(" ", "_"))
                outcome = f"{result['test_error']:.2f}%"
            except DivergedError:
                outcome = "diverged"
            print(f"{label:18}{config.train.steps:>7}{outcome:>12}", flush=True)


if __name__ == "__main__":
    main()
