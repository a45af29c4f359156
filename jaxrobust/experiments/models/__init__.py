"""The built-in classifiers, and the adapters through which a run trains any linen or nnx model."""

# A stored config may name a model by its path in this module.
from jaxrobust.experiments.models.classifiers import (  # noqa: F401
    CNN,
    MLP,
    MODELS,
    BucketingCNN,
    Logistic,
    ResNet,
    client_chunk,
)

__all__ = ["MODELS"]
