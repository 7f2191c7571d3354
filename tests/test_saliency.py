import warnings
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from PIL import Image

import resnets
from resnets.data.image_io import fit_image, open_image
from resnets.errors import DataError
from tests.support import IMAGES, ROOT, make_random_model, make_tiny_config

from matplotlib import font_manager

# Springenberg et al. 2015, Figure 1, for a ReLU's input x and the incoming signal.
RULES = {
    "gradient": lambda x, signal: signal * (x > 0),
    "deconvnet": lambda x, signal: signal * (signal > 0),
    "guided": lambda x, signal: signal * (x > 0) * (signal > 0),
}
ALL_CNN = {"data.name": "digits", "data.resize": 16, "model.width": 0.1, "model.variant": "base"}


class GroupedBranch(resnets.Branch):
    @nn.compact
    def __call__(self, x, unit):
        x = unit.act(unit.norm(unit.conv(x, unit.features, 3, unit.stride, groups=2)))
        return nn.Dense(unit.features)(x)


def make_config(stages, **settings):
    return make_tiny_config(model__depth=None, model__stages=stages, **settings)


def make_model_with_rule(config, rule):
    relu = jax.custom_vjp(lambda x: jnp.maximum(x, 0))
    relu.defvjp(lambda x: (jnp.maximum(x, 0), x), lambda x, signal: (rule(x, signal),))
    config.model.activation = relu
    return make_random_model(config)


@pytest.mark.parametrize(
    "make_case",
    [
        lambda: make_config((2, 1), model__unit="single"),
        lambda: make_config((2,), model__branch=GroupedBranch(), model__norm="layer"),
        lambda: resnets.load_config("cifar_all_cnn", ALL_CNN),
    ],
    ids=["resnet", "user_branch", "all_cnn"],
)
def test_each_rule_backpropagates_the_predicted_logit(make_case):
    trained = make_random_model(make_case())
    label = int(trained(IMAGES[:1]).argmax())
    result = resnets.saliency(trained, IMAGES[0])
    assert result.target.startswith(f"{label} (probability")

    def compute_logit(x, reference):
        return reference.model.apply(reference.variables, reference.preprocess(x[None]))[0, label]

    for name, rule in RULES.items():
        reference = make_model_with_rule(make_case(), rule)
        expected = jax.jit(jax.grad(partial(compute_logit, reference=reference)))(IMAGES[0] * 1.0)
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(result.maps[name], expected, atol=1e-4 * np.abs(expected).max())


def test_a_channel_of_a_stacked_unit_starts_from_its_maximum():
    trained = make_random_model(make_config((1, 3)))

    def compute_maximum(x):
        inputs = trained.preprocess(x[None])
        _, state = trained.model.apply(trained.variables, inputs, capture_intermediates=True)
        return state["intermediates"]["stage2"]["rest"]["conv1"]["__call__"][0][1, ..., 5].max()

    result = resnets.saliency(trained, IMAGES[0], layer="stage2/unit3/conv1", channel=5)
    expected = jax.jit(jax.grad(compute_maximum))(IMAGES[0] * 1.0)
    np.testing.assert_allclose(
        result.maps["gradient"], expected, atol=1e-4 * np.abs(expected).max()
    )


def test_the_command_writes_a_figure_and_reports_invalid_arguments(tmp_path, cli):
    run, out = ROOT / "tests" / "run_format_1", tmp_path / "maps.png"
    Image.fromarray(IMAGES[0, ..., 0]).resize((40, 30)).convert("RGB").save(tmp_path / "é 1.png")
    resnets.load_data(make_tiny_config())  # The first load prints a message.
    for image in tmp_path / "é 1.png", "test:359":
        assert cli("saliency", run, image, f"--out={out}", "--class=7")[1].startswith("7 (prob")
    before = out.read_bytes()
    for arguments, message in [
        (["test:360"], "test:0 to test:359"),
        (["missing.png"], "Cannot read the image missing.png"),
        ([out], "is the input image"),
        (["test:0", "--class=cat"], "Unknown class 'cat'"),
        (["test:0", "--layer=stage9"], "stage3/unit1 to stage3/unit2"),
        (["test:0", "--layer=stage1/unit2/conv3"], "stage1/unit2/conv2"),
        (["test:0", "--layer=stem", "--channel=4"], "channels 0 to 3"),
    ]:
        status, _, err = cli("saliency", run, *arguments, f"--out={out}")
        assert status
        assert message in err
    assert out.read_bytes() == before


def test_a_figure_shows_any_class_name_in_any_format(tmp_path):
    trained = replace(make_random_model(make_config((1,))), class_names=("猫 $x$\n", *"123456789"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for suffix, signature in ("pdf", b"%PDF"), ("SVG", b"<?xml"):
            result = resnets.saliency(
                trained, IMAGES[0], out := tmp_path / f"maps.{suffix}", label=0
            )
            assert out.read_bytes().startswith(signature)
    assert "\n猫 $x$\\n (probability" in result.figure().get_suptitle()
    if any("CJK" in path for path in font_manager.findSystemFonts()):
        assert not [warning for warning in caught if "missing from font" in str(warning.message)]
    with pytest.raises(resnets.ResnetsError, match="expected the suffix .png or .pdf or .svg"):
        resnets.saliency(trained, IMAGES[0], tmp_path / "maps.jpg")


def test_image_pixels_do_not_depend_on_the_file_format(tmp_path):
    grey = Image.fromarray(IMAGES[0, ..., 0])
    rotated = Image.Exif()
    rotated[274] = 6
    copies = {
        "grey.png": (grey, {}),
        "rgba.png": (grey.convert("RGBA"), {}),
        "palette.gif": (grey.convert("P"), {}),
        "cmyk.tiff": (grey.convert("CMYK"), {}),
        "16_bit.png": (Image.fromarray(IMAGES[0, ..., 0].astype(np.uint16) * 257), {}),
        "rotated.png": (grey.rotate(90), {"exif": rotated}),
        "rotated.tiff": (grey.rotate(90), {"exif": rotated}),
        "png.JPEG": (grey, {"format": "png"}),
    }
    for name, (image, options) in copies.items():
        image.save(tmp_path / name, **options)
        np.testing.assert_array_equal(
            fit_image(open_image(tmp_path / name), (8, 8, 3)), IMAGES[0].repeat(3, -1), name
        )
    (tmp_path / "incomplete.png").write_bytes((tmp_path / "rgba.png").read_bytes()[:80])
    Image.new("1", (9000, 9000)).save(tmp_path / "oversized.png")
    for name, message in ("incomplete.png", "truncated"), ("oversized.png", "past the limit"):
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            fit_image(open_image(tmp_path / name), (8, 8, 3))
