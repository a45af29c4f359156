"""What runs and sweeps have written, as plain records."""

from jaxrobust.experiments.store.results import load_results, load_rounds

__all__ = ["load_results", "load_rounds"]
