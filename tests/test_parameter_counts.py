"""The expected counts are derived from the sources' layer lists."""

import json

import pytest

import resnets
from resnets.models.variables import count_values
from tests.support import to_dotted_names


def count_parameters(config, **overrides):
    model = resnets.build_model(resnets.load_config(config, to_dotted_names(overrides)))
    return count_values(model.compute_variable_shapes()["params"])


@pytest.mark.parametrize(
    ("depth", "a", "b", "c", "caffe"),
    [
        (20, 269_722, 272_474, 283_962, 273_258),
        (32, 464_154, 466_906, 489_594, 468_138),
        (44, 658_586, 661_338, 695_226, 663_018),
        (56, 853_018, 855_770, 900_858, 857_898),
        (110, 1_727_962, 1_730_714, 1_826_202, 1_734_858),
        (1202, 19_421_274, 19_424_026, 20_538_714, 19_468_938),
    ],
)
def test_basic_units(depth, a, b, c, caffe):
    assert count_parameters("cifar_preact", model__depth=depth) == a
    for widening, count in ("pad", a), ("project", b), ("project_all", c):
        assert (
            count_parameters("cifar_resnet", model__depth=depth, model__widening=widening) == count
        )
    assert count_parameters("cifar_caffe", model__depth=depth) == caffe


@pytest.mark.parametrize(
    ("depth", "preact", "original", "caffe"),
    [(164, 1_703_258, 1_704_154, 1_715_818), (1001, 10_327_706, 10_328_602, 10_402_762)],
)
def test_bottleneck_units(depth, preact, original, caffe):
    assert count_parameters("cifar_preact", model__depth=depth) == preact
    assert count_parameters("cifar_resnet", model__depth=depth) == original
    assert count_parameters("cifar_caffe_preact", model__depth=depth) == caffe


def test_cifar100():
    assert count_parameters("cifar_preact", data__name="cifar100") == 1_727_962 + 5_850
    assert (
        count_parameters("cifar_preact", data__name="cifar100", model__depth=164)
        == 1_703_258 + 23_130
    )
    assert count_parameters("cifar_all_cnn", data__name="cifar100") == 1_387_108


@pytest.mark.parametrize(
    ("activation", "bn", "count"),
    [
        ("elu", False, 1_723_898),
        ("pelu", False, 1_724_010),
        ("relu", True, 1_728_090),
        ("elu", True, 1_728_090),
        ("prelu", True, 1_728_146),
        ("pelu", True, 1_728_202),
    ],
)
def test_pelu_networks(activation, bn, count):
    settings = {"model__activation": activation, "model__bn_before_activation": bn}
    assert count_parameters("cifar_pelu", **settings) == count


@pytest.mark.parametrize(
    ("base", "plain", "with_extra_conv"),
    [("A", 839_242, 1_254_250), ("B", 885_610, 1_300_618), ("C", 954_730, 1_369_738)],
)
def test_all_cnn(base, plain, with_extra_conv):
    for variant in "base", "strided", "conv_pool", "all_cnn":
        count = plain if variant in ("base", "strided") else with_extra_conv
        assert count_parameters("cifar_all_cnn", model__base=base, model__variant=variant) == count


def test_large_all_cnn():
    summary = resnets.summary(resnets.load_config("cifar_large_all_cnn"))
    assert summary["parameters"] == 77_455_690
    assert summary["blocks"][0]["output"] == [1, 1, 1920]


def test_the_command_counts_layers_and_multiply_adds(cli):
    status, out, _ = cli("summary", "--config=cifar_preact", "--config.model.depth=20", "--json")
    full, widening = 9 * 16 * 16 * 32 * 32, 9 * 16 * 32 * 16 * 16
    assert status == 0
    assert json.loads(out)["multiply_adds"] == 9 * 3 * 16 * 32 * 32 + 16 * full + 2 * widening + 640
    assert json.loads(out)["parameters"] == 269_722
    deepest = cli("summary", "--config=cifar_preact", "--config.model.depth=20000", "--json")[1]
    assert json.loads(deepest)["layers"] == 20_000


@pytest.mark.parametrize(
    ("name", "overrides", "count"),
    [
        ("resnet", {"depth": 18}, 11_689_512),
        ("resnet", {"depth": 34}, 21_797_672),
        ("resnet", {"depth": 34, "widening": "pad"}, 21_623_848),
        ("resnet", {"depth": 34, "widening": "project_all"}, 22_716_840),
        ("torch", {}, 25_557_032),
        ("resnet", {"depth": 101}, 44_549_160),
        ("resnet", {"depth": 152}, 60_192_808),
        ("resnet", {"depth": 200}, 64_673_832),
        ("preact", {"depth": 152}, 60_185_128),
        ("preact", {}, 64_666_152),
        ("all_cnn", {}, 9_372_840),
    ],
)
def test_imagenet(name, overrides, count):
    assert (
        count_parameters(f"imagenet_{name}", **{f"model.{k}": v for k, v in overrides.items()})
        == count
    )


def test_a_directory_data_sets_network_needs_only_the_class_count():
    assert count_parameters("finetune", data__classes=5) == 11_689_512 - 995 * 513


def test_the_stride_on_the_3x3_costs_more_multiply_adds():
    original, moved = (
        resnets.summary(resnets.load_config(f"imagenet_{n}")) for n in ("resnet", "torch")
    )
    sides = [block["output"][0] for block in original["blocks"]]
    assert sides == [56, 56, 56, 28, 28, 14, 14, 7, 7, 1]
    assert original["multiply_adds"] == pytest.approx(3.8e9, rel=0.02)  # He et al. 2016a, Table 1
    assert moved["multiply_adds"] == pytest.approx(4.09e9, rel=0.001)  # As torchvision lists it.
