"""Names what is in a photo, with timm's ImageNet weights from Hugging Face.

pip install ".[examples]"
python examples/classify.py photo.jpg
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

from jbn import models
from jbn.models import photos

# Each model, its weights, and the share of a photo that those were evaluated on.
MODELS = {
    "resnet18": (models.ResNet18(), "timm/resnet18.a1_in1k", 0.95),
    "resnet50": (models.ResNet50(), "timm/resnet50.a1_in1k", 0.95),
    "mobilenetv2": (models.MobileNetV2(), "timm/mobilenetv2_100.ra_in1k", 0.875),
}
CLASS_NAMES = "microsoft/resnet-50"  # timm's repositories do not list ImageNet's classes.


def read_photo(path: Path, crop_share: float) -> np.ndarray:
    try:
        with Image.open(path) as photo:
            return photos.prepare(photo, crop_share=crop_share)
    except Exception as error:  # Pillow raises many kinds for a damaged header.
        sys.exit(f"Cannot read {path} as a photo: {error}")


def download(repository: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(repository, name))
    except OSError as error:
        sys.exit(f"Cannot download {name} of {repository} from Hugging Face: {error}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs="+", type=Path, metavar="PHOTO")
    parser.add_argument("--model", choices=MODELS, default="resnet50", help="default: resnet50")
    options = parser.parse_args(argv)
    model, repository, crop_share = MODELS[options.model]

    images = np.stack([read_photo(path, crop_share) for path in options.photos])
    variables = models.from_torch(model, load_file(download(repository, "model.safetensors")))
    names = json.loads(download(CLASS_NAMES, "config.json").read_bytes())["id2label"]
    probabilities = np.asarray(jax.nn.softmax(jax.jit(model.apply)(variables, images)))
    for path, row in zip(options.photos, probabilities, strict=True):
        print(path)
        for index in np.argsort(-row)[:5]:
            print(f"{row[index]:8.1%}  {names[str(index)]}")


if __name__ == "__main__":
    main()
