"""When the GPU kernels are chosen, on a mock of the device."""

import sys
from types import SimpleNamespace

import pytest

import resnets
from resnets.config.resolver import resolve
from resnets.ops import gpu
from resnets.ops.gpu.tilings import TILINGS
from resnets.training import devices

BACKEND = SimpleNamespace(
    MIN_CHANNELS=16,
    supports=lambda s: (s.height, s.in_channels, s.out_channels, s.size, s.stride) in TILINGS,
)


@pytest.fixture
def choose_execution(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "backend", BACKEND, raising=False)
    monkeypatch.setattr(devices.memory, "get_capacity", lambda device: 80e9)

    def choose(name, settings, triton="3.6.0", capability="9.0", precision="bfloat16", count=1):
        (directory := tmp_path / f"triton-{triton}.dist-info").mkdir(exist_ok=True)
        (directory / "METADATA").write_text(f"Name: triton\nVersion: {triton}\n")
        monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
        device = SimpleNamespace(platform="gpu", compute_capability=capability)
        mesh = SimpleNamespace(size=count, local_devices=[device] * count)
        config = resolve(resnets.load_config(name, settings))
        network = resnets.build_model(config).description
        return devices.choose_execution(network, config.speed, 128, 64_000, precision, mesh)

    return choose


@pytest.mark.parametrize(
    ("name", "settings"),
    [("cifar_preact", {}), ("cifar_preact", {"model.depth": 164}), ("cifar_pelu", {})],
)
def test_the_papers_cifar_resnets_use_the_kernels(choose_execution, name, settings):
    assert choose_execution(name, settings).backend is BACKEND


@pytest.mark.parametrize(
    ("name", "settings"),
    [("cifar_preact", {"model.width": 2}), ("cifar_all_cnn", {}), ("imagenet_preact", {})],
)
def test_other_networks_get_all_of_xlas_settings(choose_execution, name, settings):
    expected = choose_execution(name, settings | {"speed.kernels": "xla"})
    assert expected.backend is None
    assert choose_execution(name, settings) == expected


@pytest.mark.parametrize(
    "machine",
    [
        {"triton": "3.2.0"},
        {"triton": "3.60.0"},
        {"capability": "8.0"},
        {"precision": "float32"},
        {"count": 2},
    ],
    ids=str,
)
def test_other_machines_use_xla(choose_execution, machine):
    assert choose_execution("cifar_preact", {}, **machine).backend is None
