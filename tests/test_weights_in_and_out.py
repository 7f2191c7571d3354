import csv
import dataclasses
import functools
import json
import os
import re
import shutil

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from flax import linen as nn
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import resnets
from resnets import build
from resnets.errors import ConfigError, DataError, ResnetsError
from resnets.interchange.weight_files import read_weight_file
from resnets.models.variables import compute_digest
from resnets.runs.file_io import OUTPUT_RECORD
from tests.support import (
    IMAGES,
    SHARED,
    assert_trees_close,
    make_random_model,
    make_tiny_config,
    make_tiny_flags,
    to_dotted_names,
    write_classes,
)

# Read at import time, before conftest.py points HF_ENDPOINT at a closed port.
HUB_ENDPOINT = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
RESNET20 = SHARED / "resnet20-pytorch"


def test_pytorch_resnet20_reproduces_its_logits_and_accuracy(cifar10_dir, tmp_path, cli):
    assert cli("import", RESNET20 / "model.safetensors", f"--workdir={tmp_path}")[0] == 0
    scores = json.loads(cli("evaluate", tmp_path, f"--config.data.dir={cifar10_dir}", "--json")[1])
    assert round(100 * (100 - scores["test_error"])) == 9173
    test = resnets.load_data(resnets.load_config("cifar_resnet", {"data.dir": cifar10_dir})).test
    expected = np.load(RESNET20 / "logits_first_100.npy")
    np.testing.assert_allclose(resnets.load(tmp_path)(test.images[:100]), expected, atol=1e-4)
    arguments = ["--config=cifar_resnet", "--config.model.depth=20", f"--workdir={tmp_path}"]
    assert "holds imported weights" in cli(*arguments, f"--config.data.dir={cifar10_dir}")[2]


@pytest.fixture
def hub(monkeypatch, isolated_caches):
    options = {"endpoint": HUB_ENDPOINT, "cache_dir": isolated_caches / "hub"}
    download = functools.partial(huggingface_hub.snapshot_download, **options)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


@pytest.mark.parametrize(("depth", "count"), [(18, 101), (50, 16)])
def test_timm_weights_reproduce_timm_logits(depth, count, hub, tmp_path, cli):
    sample, name = SHARED / "imagenet-sample", f"resnet{depth}.a1_in1k"
    if not sample.exists():
        pytest.skip("the ImageNet photographs are not in ../shared/data")
    # The reference logits are at the training resolution.
    arguments = "--config.eval.size=224", f"--workdir={tmp_path / 'run'}"
    assert cli("import", f"timm/{name}", *arguments)[0] == 0
    with (sample / "labels.csv").open() as table:
        files = [sample / row["file"] for row in csv.DictReader(table)][:count]
    for n, file in enumerate(files):  # timm's logits ignore EXIF rotations.
        if (image := Image.open(file)).getexif().get(274, 1) != 1:
            files[n] = tmp_path / f"{n}.png"
            Image.fromarray(np.array(image)).save(files[n])
    rows = json.loads(cli("predict", tmp_path / "run", *files, "--top=1000", "--json")[1])
    assert rows[0]["classes"][0]["name"].startswith("tench")
    actual = np.log(
        [[c["probability"] for c in sorted(r["classes"], key=lambda c: c["index"])] for r in rows]
    )
    expected = np.load(sample / "timm_logits.npz")[name][:count]
    np.testing.assert_allclose(
        *(x - x.mean(1, keepdims=True) for x in (actual, expected)), atol=1e-3
    )


def test_microsoft_resnet50_has_the_tensors_of_timm_resnet50(hub):
    """The two repositories publish the same weights, under different names."""
    actual, expected = map(read_weight_file, ["microsoft/resnet-50", "timm/resnet50.a1_in1k"])
    assert compute_digest(actual.tensors) == compute_digest(expected.tensors)
    assert actual.class_names[1] == "goldfish, Carassius auratus"
    assert_trees_close(actual.normalizer, expected.normalizer)
    assert dict(actual.settings.items() - expected.settings.items()) == {
        "eval.shorter_side": 256,
        "eval.crop_rounding": "floor",
    }


class ScaledConvolution(resnets.Branch):
    @nn.compact
    def __call__(self, x, unit):
        x = unit.norm(nn.Conv(unit.features, (3, 3), unit.stride)(x))
        return x * self.param("gain", nn.initializers.ones, ())


@pytest.mark.parametrize(
    "settings",
    [
        {"model__branch": ScaledConvolution(), "model__norm": "group", "model__bn_groups": 1},
        {"model__depth": 29, "model__shortcut": "exclusive_gate", "model__activation": "prelu"},
        {"model__ordering": "bn_after_add", "model__bn_average": "caffe", "model__conv_bias": True},
        {
            "model__depth": None,
            "model__stages": (2, 1),
            "model__width": 1,
            "model__channels": (3, 5),
        },
        {"model__activation": "pelu", "model__pelu_form": "mul_div", "model__shortcut": "scaled"},
    ],
)
def test_safetensors_round_trip_preserves_the_model(settings, tmp_path):
    trained = make_random_model(make_tiny_config(**settings))
    (file,) = resnets.export(trained, "safetensors", tmp_path / "out")
    config = resnets.load_config("imagenet_torch", {"model.branch": settings.get("model__branch")})
    resnets.import_weights(file, config, tmp_path / "run")
    imported = resnets.load(tmp_path / "run", config)
    assert imported.model.description == trained.model.description
    assert_trees_close(imported.variables, {"batch_stats": {}} | trained.variables)
    assert_trees_close(imported.preprocess(IMAGES), trained.preprocess(IMAGES))


def test_an_export_has_pytorch_names_and_layouts(tmp_path):
    if not RESNET20.exists():
        pytest.skip("the PyTorch ResNet-20 is not in ../shared/data")
    resnets.import_weights(RESNET20, workdir=tmp_path / "run")
    (file,) = resnets.export(tmp_path / "run", "safetensors", tmp_path / "out")
    expected = load_file(RESNET20 / "model.safetensors")
    assert_trees_close(load_file(file), {k.replace("linear", "fc"): v for k, v in expected.items()})


@pytest.mark.parametrize(
    ("modify_tensors", "message"),
    [
        (lambda t: t.pop("layer2.1.bn1.running_var"), "layer2.1.bn1.running_var is missing"),
        (lambda t: t.update(stray=np.zeros(1)), "stray is not in the model"),
        (lambda t: t.update({"fc.bias": np.zeros(3)}), r"fc.bias has shape \(3,\), not \(10,\)"),
        (lambda t: t["fc.bias"].fill(np.nan), "not finite, in fc.bias"),
    ],
)
def test_an_invalid_tensor_is_reported_by_name(modify_tensors, message, tmp_path):
    config = make_tiny_config(data__name="cifar10")
    (file,) = resnets.export(make_random_model(config), "safetensors", tmp_path)
    modify_tensors(tensors := load_file(file))
    save_file({f"module.{name}": tensor for name, tensor in tensors.items()}, file)
    with pytest.raises(ConfigError, match=message):
        resnets.import_weights(file, config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_override_equal_to_the_config_value_takes_precedence_over_the_file(tmp_path):
    trained = make_random_model(
        make_tiny_config(model__zero_channels="centered", data__normalize="pixel_mean")
    )
    (file,) = resnets.export(trained, "safetensors", tmp_path)
    resnets.import_weights(file, make_tiny_config(data__normalize="channel"), tmp_path / "run")
    imported = resnets.load(tmp_path / "run")
    assert imported.normalizer.mean == pytest.approx([78], abs=1)
    assert imported.config.model.zero_channels == "centered"


def test_a_file_that_is_not_safetensors_is_reported(tmp_path, cli):
    (tmp_path / "model.pth").write_bytes(b"PK\x03\x04" + bytes(50))
    _, _, err = cli(
        "import", tmp_path / "model.pth", *make_tiny_flags(), f"--workdir={tmp_path / 'run'}"
    )
    assert "model.pth as safetensors" in err


def export_tensors(trained, directory):
    """Writes the network's tensors with no markers or metadata, as another program would."""
    (file,) = resnets.export(trained, "safetensors", directory)
    save_file({n: t for n, t in load_file(file).items() if "=" not in n}, file)
    return file


def read_metadata(file):
    with safe_open(file, "numpy") as opened:
        return opened.metadata()


@pytest.mark.parametrize("form", ["current", "0.4.0", "no metadata"])
def test_import_requires_the_part_that_an_export_was_trained_with(form, tmp_path):
    config = make_tiny_config(model__activation=jax.nn.tanh)
    trained = make_random_model(config)
    (file,) = resnets.export(trained, "safetensors", tmp_path)
    tensors, metadata = load_file(file), read_metadata(file)
    if form == "0.4.0":
        settings = json.loads(metadata["resnets.settings"])
        del settings["model.activation"], metadata["resnets.checksum"]
        metadata["resnets.settings"] = json.dumps(settings)
        save_file({n: t for n, t in tensors.items() if "=" not in n}, file, metadata)
    elif form == "no metadata":
        save_file(tensors, file)
        config.data.normalize = "channel"
    else:
        with pytest.raises(ConfigError, match="tanh.*different part"):
            resnets.import_weights(
                file, make_tiny_config(model__activation=jax.nn.silu), tmp_path / "run"
            )
    with pytest.raises(ConfigError, match="trained with model.activation=.*config has relu"):
        resnets.import_weights(file, make_tiny_config(data__normalize="channel"), tmp_path / "run")
    resnets.import_weights(file, config, tmp_path / "run")
    assert resnets.load(tmp_path / "run", config).model.description == trained.model.description


def test_a_default_does_not_replace_an_exports_setting(tmp_path):
    (file,) = resnets.export(
        make_random_model(make_tiny_config(model__activation="elu")), "safetensors", tmp_path
    )
    resnets.import_weights(file, resnets.default_config(), tmp_path / "run")
    assert resnets.load(tmp_path / "run").config.model.activation == "elu"


@pytest.mark.parametrize(
    ("assignment", "zero_channels", "normalize", "assumed"),
    [
        ("config.model.zero_channels = 'after'", "after", "imagenet", "data.normalize=imagenet"),
        # The value that cifar_resnet has too.
        (
            "config.data.normalize = 'pixel_mean'",
            "centered",
            "pixel_mean",
            "zero_channels=centered",
        ),
    ],
)
def test_config_file_values_take_precedence_and_assumptions_are_logged(
    assignment, zero_channels, normalize, assumed, tmp_path, cli
):
    images = write_classes(tmp_path / "images", dict.fromkeys("abcdefghij", 2))
    settings = {"data.name": "folder", "data.dir": str(images), "data.size": 8, "model.depth": 8}
    (tmp_path / "base.py").write_text(
        "import resnets\n"
        "def get_config():\n"
        f"    config = resnets.load_config('cifar_resnet', {settings})\n"
        f"    {assignment}\n"
        "    return config\n"
    )
    file = export_tensors(
        make_random_model(resnets.load_config("cifar_resnet", settings)), tmp_path
    )
    arguments = f"--config={tmp_path / 'base.py'}", f"--workdir={tmp_path / 'run'}"
    output = cli("import", file, *arguments)[1]
    config = resnets.load(tmp_path / "run").config
    assert (config.model.zero_channels, config.data.normalize) == (zero_channels, normalize)
    assert assumed in output
    assert assignment.split()[0].removeprefix("config.") not in output


SMALL_RESNET18 = {"model.depth": 18, "model.width": 1 / 32, "data.classes": 10}


@pytest.fixture(scope="module")
def torch_weights(tmp_path_factory):
    trained = make_random_model(resnets.load_config("imagenet_torch", SMALL_RESNET18))
    return export_tensors(trained, tmp_path_factory.mktemp("weights"))


def import_with_timm_config(weights, content, directory, **overrides):
    shutil.copy(weights, directory)
    (directory / "config.json").write_text(json.dumps(content))
    config = resnets.load_config("imagenet_resnet", SMALL_RESNET18 | to_dotted_names(overrides))
    resnets.import_weights(directory, config, directory / "run")
    return resnets.load(directory / "run")


@pytest.mark.parametrize(
    ("is_nested", "overrides", "test_size", "shorter_side"),
    [(True, {}, 96, 96), (False, {}, 96, 96), (False, {"eval__size": 64}, 64, 80)],
)
def test_timm_preprocessing_is_read_from_both_forms(
    is_nested, overrides, test_size, shorter_side, torch_weights, tmp_path
):
    fields = {"input_size": [3, 64, 64], "crop_pct": 0.8, "interpolation": "bilinear"}
    fields |= {"test_input_size": [3, 96, 96], "test_crop_pct": 1.0, "std": 3 * [0.5]}
    content = {"architecture": "resnet18", **({"pretrained_cfg": fields} if is_nested else fields)}
    imported = import_with_timm_config(torch_weights, content, tmp_path, **overrides)
    resize = dataclasses.astuple(build.make_resize_and_crop(imported.config))
    assert resize[1:] == (64, test_size, shorter_side, "bilinear", "nearest")
    assert imported.normalizer.std.tolist() == 3 * [127.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"architecture": "resnetblur18"}, "architecture='resnetblur18'"),
        ({"architecture": "resnetaa50"}, "architecture='resnetaa50'"),
        ({"model_args": {"act_layer": "silu"}}, "model_args.act_layer"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"pretrained_cfg": {"crop_mode": "squash"}}, "crop_mode='squash'"),
        ({"crop_pct": 0}, "crop_pct"),
        ({"crop_pct": "0.95"}, "crop_pct is '0.95'; expected finite numbers"),
        ({"label_names": {"0": "a", "2": "b"}}, "no name for output 1"),
        ({"std": [0, 0, 0]}, "standard deviation"),
        ({"architecture": None, "model_type": "vit"}, "model_type='vit'"),
        ({"architecture": None, "model_type": "resnet", "hidden_act": "gelu"}, "hidden_act='gelu'"),
    ],
)
def test_an_unsupported_model_config_is_rejected(content, message, torch_weights, tmp_path):
    with pytest.raises(DataError, match=message):
        import_with_timm_config(torch_weights, {"architecture": "resnet18"} | content, tmp_path)
    assert not (tmp_path / "run").exists()


def rename_for_transformers(name):
    layer, leaf = name.rsplit(".", 1)
    outer = {"conv1": "convolution", "bn1": "normalization"}
    if layer == "fc" or layer in outer:
        prefix = "classifier.1" if layer == "fc" else f"resnet.embedder.embedder.{outer[layer]}"
        return f"{prefix}.{leaf}"
    stage, unit, layer = layer.split(".", 2)
    inner = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for index in range(3):
        inner[f"conv{index + 1}"] = f"layer.{index}.convolution"
        inner[f"bn{index + 1}"] = f"layer.{index}.normalization"
    return f"resnet.encoder.stages.{int(stage[-1]) - 1}.layers.{unit}.{inner[layer]}.{leaf}"


def test_a_transformers_directory_as_windows_saves_it_needs_no_config(tmp_path, cli, monkeypatch):
    sizes = {"model.stages": (1, 2), "model.channels": (2, 3), "model.stem_channels": 5}
    config = resnets.load_config("imagenet_torch", sizes | {"model.unit": "bottleneck"})
    config.model.stride_on, config.data.classes, config.data.size = "1x1", 10, 20
    trained = make_random_model(config)
    tensors = load_file(file := export_tensors(trained, directory := tmp_path / "my-model"))
    save_file({rename_for_transformers(name): t for name, t in tensors.items()}, file)
    names = [f"é{index}" for index in range(10)]
    files = {
        "config.json": {
            "model_type": "resnet",
            "downsample_in_bottleneck": True,
            "id2label": dict(reversed(list(enumerate(names)))),
        },
        "preprocessor_config.json": {"size": {"shortest_edge": 20}, "image_std": [1, 0.5, 0.25]},
    }
    for (name, content), encoding in zip(files.items(), ["utf-16", "utf-8-sig"], strict=True):
        text = json.dumps(content, indent=2, ensure_ascii=False)
        (directory / name).write_text(text, encoding, newline="\r\n")
    monkeypatch.chdir(tmp_path)
    assert cli("import", directory)[0] == 0
    imported = resnets.load("runs/my-model")
    assert imported.model.description.stages == trained.model.description.stages
    assert_trees_close(imported.variables, trained.variables)
    assert imported.class_names == tuple(names)
    assert_trees_close(imported.normalizer[:2], (np.full(3, 127.5), 255 / np.array([1, 2, 4])))
    # The shorter side is ⌊20 / 0.875⌋ = 22, so the margins of 2 and 3 both give an offset of 1.
    pixels = np.random.default_rng(0).integers(256, size=(22, 23, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("image.png")
    np.testing.assert_array_equal(imported.read_image("image.png"), pixels[1:21, 1:21])

    (directory / "preprocessor_config.json").write_text('{"size": 384}')
    assert "size=384, at which images are warped" in cli("import", directory)[2]


@pytest.mark.parametrize("prefix", ["model.", "_orig_mod.module.", "module.net._orig_mod."])
def test_a_prefix_is_removed(prefix, torch_weights, tmp_path):
    tensors = load_file(torch_weights)
    save_file({prefix + name: t for name, t in tensors.items()}, tmp_path / "model.safetensors")
    file = read_weight_file(tmp_path)
    assert_trees_close(file.tensors, tensors)
    assert (file.settings["model.depth"], file.settings["model.width"]) == (18, 1 / 32)


@pytest.mark.parametrize(
    ("prefixes", "message"),
    [(["model.", "ema."], "prefixes 'ema.' and 'model.'"), (["", "module."], "2 tensors for")],
)
def test_a_file_with_two_networks_is_rejected(prefixes, message, torch_weights, tmp_path):
    tensors = {p + name: t for p in prefixes for name, t in load_file(torch_weights).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(DataError, match=message):
        read_weight_file(tmp_path)


def test_a_cifar_network_gets_the_class_names_and_image_shape_of_a_given_directory(tmp_path, cli):
    file = export_tensors(
        make_random_model(resnets.load_config("cifar_resnet", {"model.depth": 8})), tmp_path
    )
    images = write_classes(tmp_path / "images", dict.fromkeys("abcdefghij", 2))
    assert (
        cli("import", file, f"--config.data.dir={images}", f"--workdir={tmp_path / 'run'}")[0] == 0
    )
    assert (imported := resnets.load(tmp_path / "run")).class_names == tuple("abcdefghij")
    assert imported.config.data.shape == (30, 40, 3)  # Not the default config's crop of 224.
    config = resnets.load_config("imagenet_torch", {"data.dir": images, "data.size": 32})
    resnets.import_weights(file, config, tmp_path / "sized")
    assert resnets.load(tmp_path / "sized").config.data.shape == (32, 32, 3)


def test_class_names_are_read_as_a_spreadsheet_saves_them(torch_weights, tmp_path, cli):
    names = ["tench, Tinca tinca", *"bcdefghié"]
    text = "\r\n".join([f'"{names[0]}"', *names[1:], ""])
    (tmp_path / "names.csv").write_bytes(text.encode("utf-16"))
    arguments = f"--class-names={tmp_path / 'names.csv'}", f"--workdir={tmp_path / 'run'}"
    assert cli("import", torch_weights, *arguments)[0] == 0
    assert resnets.load(tmp_path / "run").class_names == tuple(names)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.float8_e4m3fn])
def test_quantized_kernels_are_rejected(dtype, torch_weights, tmp_path):
    tensors = load_file(torch_weights)
    tensors["conv1.weight"] = tensors["conv1.weight"].astype(dtype)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(DataError, match="conv1.weight in .* has dtype"):
        resnets.import_weights(tmp_path, "imagenet_resnet", tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("imagenet_torch", {}, set()),
        (
            "imagenet_torch",
            {"model.activation": "elu", "model.norm": "layer"},
            {"activation=elu", "norm=layer"},
        ),
        ("imagenet_torch", {"model.ordering": "relu_before_add"}, {"ordering=relu_before_add"}),
        ("imagenet_resnet", {"model.depth": 50}, {"stride_on=1x1", "stem_pool=ceil"}),
    ],
)
def test_an_export_has_a_key_for_each_difference_from_torchvision(
    name, overrides, expected, tmp_path
):
    trained = make_random_model(resnets.load_config(name, SMALL_RESNET18 | overrides))
    (file,) = resnets.export(trained, "safetensors", tmp_path)
    extra_keys = {key for key in load_file(file) if not re.match(r"(conv1|bn1|layer\d|fc)\.", key)}
    assert extra_keys == {f"resnets_requires.model.{setting}" for setting in expected}


def test_an_export_overwrites_only_an_unmodified_export(tmp_path):
    (file,) = resnets.export(
        make_random_model(make_tiny_config(model__depth=8)), "safetensors", tmp_path
    )
    (tmp_path / OUTPUT_RECORD).unlink()  # 0.4.0 wrote none.
    trained = make_random_model(make_tiny_config())
    resnets.export(trained, "safetensors", tmp_path)
    tensors, metadata = load_file(file), read_metadata(file)
    assert "layer1.1.conv1.weight" in tensors
    for foreign_metadata in None, metadata:
        save_file(tensors | {"fc.bias": np.zeros(10, np.float32)}, file, foreign_metadata)
        with pytest.raises(ResnetsError, match="model.safetensors exists"):
            resnets.export(trained, "safetensors", tmp_path)
        assert not load_file(file)["fc.bias"].any()
