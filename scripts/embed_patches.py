"""Real embeddings for `benchmark_kmeans.py`: DINOv2-small's patch tokens, 256 for each photograph in zip files."""

import argparse
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModel

from equipart.common.precision import Precision

SIDE = 224
TOKENS = 256
MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="an .npy file")
    parser.add_argument("archives", nargs="+", type=zipfile.ZipFile)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    photographs = [(each, name) for each in options.archives for name in each.namelist() if name.endswith(".jpg")]
    generator = np.random.default_rng(0)
    chosen = generator.choice(len(photographs), -(-options.rows // TOKENS), replace=False)
    precision = Precision.choose("auto", torch.device("cpu"))
    model = AutoModel.from_pretrained("facebook/dinov2-small").to(precision.compute)
    tokens = []
    for batch in np.array_split(chosen, max(1, len(chosen) // 4)):
        files = [archive.open(name) for archive, name in (photographs[index] for index in batch)]
        pixels = np.stack([ImageOps.fit(Image.open(file).convert("RGB"), (SIDE, SIDE)) for file in files])
        images = ((torch.from_numpy(pixels) / 255 - MEAN) / STD).permute(0, 3, 1, 2)
        with torch.inference_mode():
            tokens.append(model(images.to(precision.compute)).last_hidden_state[:, 1:].flatten(0, 1))
    # Shuffled, since neighbouring patches are alike, and no contender should gain from their order.
    order = torch.from_numpy(generator.permutation(len(chosen) * TOKENS)[: options.rows])
    np.save(options.out, torch.cat(tokens)[order].float().numpy())


if __name__ == "__main__":
    main()
