"""torch's ResNet-18 in NumPy, on NCHW images and under torch's names, and random weights for it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BLOCKS = [
    (f"layer{stage + 1}.{block}.", 2**stage, stage > 0 == block) for stage in range(4) for block in (0, 1)
]


def random_weights(*, width=2, stem=3, classes=5, channels=3, statistics=True):
    rng, weights = np.random.default_rng(0), {}

    def add(conv, norm, inputs, outputs, size):
        weights[f"{conv}.weight"] = rng.normal(size=(outputs, inputs, size, size)) / size / inputs**0.5
        weights[f"{norm}.weight"] = rng.uniform(0.5, 1.5, outputs)
        weights[f"{norm}.bias"] = rng.normal(0.2, 0.2, outputs)
        if statistics:
            weights[f"{norm}.running_mean"] = rng.normal(0, 0.2, outputs)
            weights[f"{norm}.running_var"] = rng.uniform(0.3, 1.5, outputs)

    add("conv1", "bn1", channels, width, stem)
    for block, times, shrinks in BLOCKS:
        outputs = times * width
        add(f"{block}conv1", f"{block}bn1", outputs // 2 if shrinks else outputs, outputs, 3)
        add(f"{block}conv2", f"{block}bn2", outputs, outputs, 3)
        if shrinks:
            add(f"{block}downsample.0", f"{block}downsample.1", outputs // 2, outputs, 1)
    weights |= {"fc.weight": rng.normal(size=(classes, 8 * width)), "fc.bias": rng.normal(size=classes)}
    counts = {
        name.replace("running_var", "num_batches_tracked"): np.array(7) for name in weights if "_var" in name
    }
    return {name: array.astype(np.float32) for name, array in weights.items()} | counts


def _windows(x, size, stride, fill=0.0):
    x = np.pad(x, [(0, 0), (0, 0), *[(size // 2, size // 2)] * 2], constant_values=fill)
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def logits(weights, x, *, groups=None):
    def layer(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = np.einsum("ncyxij,ocij->noyx", _windows(x, kernel.shape[-1], stride), kernel)
        own = {
            name.split(".")[-1]: a[:, None, None]
            for name, a in weights.items()
            if a.ndim == 1 and name.startswith(norm)
        }
        if groups is None:
            x = (x - own["running_mean"]) / np.sqrt(own["running_var"] + 1e-5)
        else:
            rows = x.reshape(len(x) * groups, -1).T
            x = ((rows - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5)).T.reshape(x.shape)
        return x * own["weight"] + own["bias"]

    is_imagenet = weights["conv1.weight"].shape[-1] == 7
    x = layer(x.astype(float), "conv1", "bn1", 2 if is_imagenet else 1).clip(0)
    if is_imagenet:
        x = _windows(x, 3, 2, -np.inf).max((4, 5))
    for block, _, shrinks in BLOCKS:
        y = layer(x, f"{block}conv1", f"{block}bn1", 2 if shrinks else 1).clip(0)
        y = layer(y, f"{block}conv2", f"{block}bn2", 1)
        x = (y + (layer(x, f"{block}downsample.0", f"{block}downsample.1", 2) if shrinks else x)).clip(0)
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]
