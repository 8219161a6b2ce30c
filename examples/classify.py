"""Names what pictures show. A picture's bytes go up once, and only its top five come down."""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from resnet import ResNet18
from sklearn.datasets import load_sample_image

import pumice
import pumice.array as xp
from pumice import image, nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pictures", nargs="*", help="two of scikit-learn's if there are none")
options = parser.parse_args()

model = ResNet18().eval()
nn.load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), model, strict=False)
labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())


@pumice.jit
def top_five(pixels):
    x = image.resize(pixels, shorter=235, mode="bicubic", antialias=True)
    x = image.convert_dtype(image.center_crop(x, (224, 224)), xp.float32)
    x = image.normalize(x, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    odds = nn.softmax(model(xp.moveaxis(x, -1, 0)[None]))[0]
    best = xp.argsort(odds, descending=True)[:5]
    return xp.stack([xp.astype(best, xp.float32), odds[best]], axis=1)


def read(name):
    try:
        return np.asarray(ImageOps.exif_transpose(Image.open(name)).convert("RGB"))
    except OSError as error:
        parser.error(f"cannot read {name}: {error}")


for name in options.pictures or ["china.jpg", "flower.jpg"]:
    pixels, before = read(name) if options.pictures else load_sample_image(name), pumice.stats()
    found = top_five(pixels).tolist()
    up, down = (pumice.stats()[key] - before[key] for key in ("bytes_uploaded", "bytes_downloaded"))
    print(f"{name}: {pixels.nbytes:,} bytes; {up:,} went up, and {down} came down")
    for number, odds in found:
        print(f"  {odds:6.1%}  {labels['id2label'][str(int(number))]}")
