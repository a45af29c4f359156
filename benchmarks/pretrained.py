"""Checks that our ResNet-18 gives timm's logits on timm's trained weights. It needs timm, and downloads 47 MB."""

import sys

import jax
import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download

from jaxrobust.experiments.models import MODELS
from jaxrobust.experiments.models.weights import fitted, read_arrays

NAME, TOLERANCE = "resnet18.a1_in1k", 1e-3


def main():
    path = hf_hub_download(f"timm/{NAME}", "model.safetensors")
    theirs = timm.create_model(NAME, pretrained=True).eval()
    ours, rng, gaps = MODELS["resnet18"](1000, stem="imagenet"), np.random.default_rng(0), []
    shapes = jax.eval_shape(ours.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    params, model_state, _ = fitted(read_arrays(path), shapes.pop("params"), shapes, path)
    for height, width in ((224, 224), (32, 32), (75, 50)):
        images = rng.standard_normal((4, height, width, 3), np.float32)
        with torch.no_grad():
            expected = theirs(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()
        with jax.default_matmul_precision("highest"):  # A GPU would round to TF32.
            logits = jax.jit(ours.apply)({"params": params, **model_state}, images)
        gaps.append(np.abs(logits - expected).max())
        print(f"{height}x{width}: logits up to {np.abs(expected).max():.1f} differ by at most {gaps[-1]:.1e}")
    if not np.max(gaps) <= TOLERANCE:
        sys.exit(f"The logits differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
