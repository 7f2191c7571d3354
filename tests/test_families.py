"""Every source's recipe trains, resumes and evaluates through the command line."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.support import assert_same_run, copy_rewound_run

SMALL = "data.name=arrays train.steps=6 train.batch_size=16 train.checkpoint_every=4"
RESNET = "model.stages=1,2 model.width=0.25"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cifar_torch", f"{RESNET} model.shortcut=dropout"),
        ("cifar_pelu", RESNET),
        ("cifar_caffe", f"{RESNET} eval.bn_statistics=batch"),
        ("cifar_all_cnn", "model.width=0.1 model.variant=conv_pool data.resize=16"),
        ("cifar_large_all_cnn", "model.width=0.01 data.resize=32"),
    ],
)
def test_a_recipe_trains_resumes_and_evaluates(name, settings, tmp_path, cli):
    flags = [f"--config={name}", *(f"--config.{s}" for s in f"{SMALL} {settings}".split())]
    digits = load_digits()
    x, y = (15 * digits.images).astype(np.uint8), digits.target
    np.savez(
        tmp_path / "digits.npz", x_train=x[:80], y_train=y[:80], x_test=x[-20:], y_test=y[-20:]
    )
    flags.append(f"--config.data.dir={tmp_path / 'digits.npz'}")
    uninterrupted = tmp_path / "uninterrupted"
    result = json.loads(cli(*flags, f"--workdir={uninterrupted}", "--json")[1])
    resumed = copy_rewound_run(uninterrupted, tmp_path / "resumed", 4)
    assert "Resuming at step 4" in cli(*flags, f"--workdir={resumed}")[1]
    assert_same_run(resumed, uninterrupted)
    evaluation = json.loads(cli("evaluate", uninterrupted, "--json")[1])
    assert evaluation["test_loss"] == result["test_loss"]
