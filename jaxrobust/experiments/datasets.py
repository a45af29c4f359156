"""Data sets, checked, normalised and divided into training, validation and test examples."""

from jaxrobust.experiments.data.datasets import DATASETS, Dataset, Examples, load_dataset

__all__ = ["DATASETS", "Dataset", "Examples", "load_dataset"]
