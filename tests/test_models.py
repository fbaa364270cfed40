"""The models against timm and plain Flax, their weights' way in, and the photo example.

The slow tests download timm's weights from Hugging Face.
"""

import functools
import io
import re
import runpy
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import skimage
from flax_networks import draw_variables, loss_and_gradients, variant
from huggingface_hub import hf_hub_download
from PIL import ExifTags, Image
from safetensors.numpy import load_file
from support import normal

from jbn import models
from jbn.models import photos
from jbn.testing import assert_close

slow = pytest.mark.slow
PHOTOS = (skimage.data.chelsea, skimage.data.coffee)


class TinyResNet(models.ResNet50):
    depths = (2, 1)


@functools.cache
def timm_weights(name):
    return load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))


def pretrained_logits(model, name, images):
    with jax.default_matmul_precision("highest"):
        return jax.jit(model.apply)(models.from_torch(model, timm_weights(name)), images)


@slow
@pytest.mark.parametrize(
    ("model", "name", "expected"),
    [
        (models.ResNet18(), "resnet18.a1_in1k", [0.9614, 0.9986]),
        (models.ResNet50(), "resnet50.a1_in1k", [0.6498, 1.0]),
    ],
    ids=["18", "50"],
)
def test_pretrained_resnets_recognize_a_cat_and_an_espresso(model, name, expected):
    images = np.stack([photos.prepare(Image.fromarray(photo())) for photo in PHOTOS])
    probabilities = jax.nn.softmax(pretrained_logits(model, name, images))
    np.testing.assert_array_equal(probabilities.argmax(1), [285, 967])
    np.testing.assert_allclose(probabilities.max(1), expected, atol=2e-4)


@slow
def test_pretrained_mobilenet_gives_timms_logits():
    images = photos.normalize(np.stack([photo()[40:264, 110:334] for photo in PHOTOS]))
    logits = pretrained_logits(models.MobileNetV2(), "mobilenetv2_100.ra_in1k", images)
    # From timm 1.0.32 on PyTorch 2.14.1: every 125th logit, and the norm of them all.
    expected = [
        [-0.09189, -0.21509, -0.94361, -2.60888, -0.28104, 0.45549, 1.82219, -1.12433],
        [-0.63056, 0.243, 0.88732, 0.18992, -0.31507, 1.00662, -0.60533, 0.19084],
    ]
    np.testing.assert_allclose(logits[:, ::125], expected, atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(logits, axis=1), [42.88636, 37.18886], rtol=1e-5)


@slow
def test_a_training_step_is_plain_flaxs():
    with jax.enable_x64(True):  # Any coarser, and rounding would flip some ReLUs.
        model = TinyResNet(num_classes=5, dtype="float64")
        variables = jax.tree.map(np.float64, draw_variables(model))
        batch = normal((3, 18, 14, 3), "float64"), np.array([4, 0, 2])
        ours, theirs = (
            jax.jit(functools.partial(loss_and_gradients, variant(model, name)))(variables, *batch)
            for name in ("jbn", "flax")
        )
        chex.assert_trees_all_close(ours, theirs, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        (models.ResNet18(), 11_689_512),
        pytest.param(models.ResNet50(), 25_557_032, marks=slow),
        pytest.param(models.MobileNetV2(), 3_504_872, marks=slow),
    ],
    ids=["ResNet18", "ResNet50", "MobileNetV2"],
)
def test_shapes_and_types(model, parameters):
    model, images = model.clone(dtype="bfloat16"), jax.ShapeDtypeStruct((2, 40, 33, 3), "float32")
    logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), images)
    assert (logits.shape, logits.dtype) == ((2, 1000), "bfloat16")
    assert set(variables) == {"params", "batch_stats"}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == parameters
    with pytest.raises(ValueError, match=r"images must be .* got \(8, 8, 3\)"):
        model.apply(variables, np.zeros((8, 8, 3)))


@pytest.mark.parametrize("prefix", ["", "module.", pytest.param("_orig_mod.module.", marks=slow)])
def test_to_torch_and_back(prefix):
    variables = draw_variables(TinyResNet())
    state = models.to_torch(variables) | {"bn1.num_batches_tracked": np.array(7)}
    assert state["layer2.0.downsample.0.weight"].shape == (512, 256, 1, 1)
    state = {prefix + name: tensor for name, tensor in state.items()}
    chex.assert_trees_all_equal(models.from_torch(TinyResNet(), state), variables)


def test_from_torch_names_a_prefix_that_only_some_names_have():
    state = models.to_torch(draw_variables(TinyResNet()))
    state = {prefix + name: state[name] for name in state for prefix in ("ema.", "model.")}
    with pytest.raises(ValueError, match=r"holds 'ema\.bn1\.bias', which has no place"):
        models.from_torch(TinyResNet(), state)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layer1.1.bn2.running_var", None, "lacks {}, of shape (64,)"),
        ("conv1.weight", np.zeros((7, 7, 3, 64)), "{} must have shape (64, 3, 7, 7)"),
        ("fc.bias", np.zeros(10), "{} must have shape (1000,) for TinyResNet, got (10,)"),
        ("layer1.2.conv1.weight", np.zeros(1), "holds {}, which has no place"),
    ],
)
def test_from_torch_names_a_bad_tensor(name, tensor, message):
    state = models.to_torch(draw_variables(TinyResNet())) | {name: tensor}
    with pytest.raises(ValueError, match=re.escape(message.format(repr(name)))):
        models.from_torch(TinyResNet(), {k: v for k, v in state.items() if v is not None})


def test_a_photo_is_turned_upright():
    upright, file, exif = Image.fromarray(skimage.data.chelsea()), io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    np.testing.assert_array_equal(photos.prepare(Image.open(file)), photos.prepare(upright))


@pytest.mark.parametrize(
    ("mode", "size", "colour", "rgb"),
    [
        ("L", (300, 200), 77, (77, 77, 77)),
        ("I;16", (30, 20), 77 << 8, (77, 77, 77)),
        ("RGBA", (1, 1), (10, 20, 30, 255), (10, 20, 30)),
        ("RGBA", (2, 50_000), (10, 20, 30, 0), (255, 255, 255)),
        ("CMYK", (30, 20), (255, 0, 0, 0), (0, 255, 255)),
    ],
)
def test_any_kind_of_photo_becomes_rgb(mode, size, colour, rgb):
    expected = photos.normalize(np.broadcast_to(rgb, (224, 224, 3)))
    assert_close(photos.prepare(Image.new(mode, size, colour)), expected)


def saved(pixels, kind, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


GREY = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)


@pytest.mark.parametrize(
    ("kind", "pixels"),
    [
        *((kind, GREY * np.uint16(257)) for kind in ("PNG", "PPM", "TIFF")),
        ("TIFF", (GREY * np.uint16(257)).astype(">u2")),
        ("TIFF", GREY / np.float32(255)),
    ],
)
def test_a_deep_photo_is_the_png_of_its_pixels(kind, pixels):
    expected = photos.prepare(saved(GREY, "PNG"))
    np.testing.assert_array_equal(photos.prepare(saved(pixels, kind)), expected)


@pytest.mark.parametrize(
    "pixels", [np.int32(GREY) << 8, np.float32(GREY), np.full((2, 2), np.nan, np.float32)]
)
def test_a_photo_with_no_known_white_is_refused(pixels):
    with pytest.raises(ValueError, match=f"{pixels.dtype} pixels, from .* which value is white"):
        photos.prepare(saved(pixels, "TIFF"))


def test_damaged_metadata_matter_only_if_they_hide_the_orientation():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "A camera"
    # The maker's name, under the tag of a resolution.
    damaged = exif.tobytes().replace(b"\x01\x0f", b"\x01\x1a")
    found = photos.prepare(saved(np.rot90(GREY), "PNG", exif=damaged))
    np.testing.assert_array_equal(found, photos.prepare(saved(GREY, "PNG")))
    with pytest.raises(ValueError, match="metadata are damaged"):
        photos.prepare(saved(GREY, "PNG", exif=damaged[:11]))


@pytest.fixture(scope="module")
def classify():
    return runpy.run_path(str(Path(__file__).parent.parent / "examples/classify.py"))["main"]


@slow
def test_the_example_names_a_cat(classify, tmp_path, capsys):
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "pet.png")
    classify([str(tmp_path / "pet.png"), "--model", "resnet18"])
    assert capsys.readouterr().out.splitlines()[1].split() == ["96.1%", "Egyptian", "cat"]


@pytest.mark.parametrize("name", ["missing.jpg", "text.jpg", "cut.jpg", "."])
def test_the_example_names_a_bad_file(classify, tmp_path, name):
    (tmp_path / "text.jpg").write_text("no photo")
    Image.fromarray(skimage.data.chelsea()).save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(whole.getvalue()[:2000])
    with pytest.raises(SystemExit, match=re.escape(f"Cannot read {tmp_path / name} as a photo")):
        classify([str(tmp_path / name)])
