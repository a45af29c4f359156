"""ByzFL, ByzPy and torch, where they are installed."""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


def installed(name) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def submodule(path):
    """Imports without running the top package, which needs torchvision and more that the rules do not."""
    package = path.split(".")[0]
    if package not in sys.modules:
        locations = importlib.util.find_spec(package).submodule_search_locations
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = locations
    return importlib.import_module(path)


def torch_device() -> str:
    import torch

    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def finished(result):
    """Waits for a GPU, without copying from it."""
    if getattr(result, "is_cuda", False):
        sys.modules["torch"].cuda.synchronize()
    return result


def to_tensor(array):
    import torch

    return torch.tensor(np.asarray(array), device=torch_device())


def to_numpy(result):
    if isinstance(result, list | tuple):
        return np.stack([to_numpy(part) for part in result])
    return result.cpu().numpy() if hasattr(result, "cpu") else np.asarray(result)


def _byzfl(f):
    rules, attacks = submodule("byzfl.aggregators"), submodule("byzfl.attacks")
    return {
        "mean": rules.Average(),
        "median": rules.Median(),
        "trimmed_mean": rules.TrMean(f),
        "meamed": rules.Meamed(f),
        "krum": rules.Krum(f),
        "multi_krum": rules.MultiKrum(f),
        "geometric_median": rules.GeometricMedian(nu=0.1, T=8),
        "centered_clipping": lambda x: rules.CenteredClipping(L=3, tau=100.0)(x),  # a fresh centre each time
        "monna": rules.MoNNA(f),
        # These two overwrite their input, so they get a copy: ours, like ByzPy's, return a new stack.
        "clip": lambda x: rules.Clipping(100.0)(x * 1),
        "arc": lambda x: rules.ARC(f)(x * 1),
        "nnm": rules.NNM(f),
        "nnm,trimmed_mean": lambda x: rules.TrMean(f)(rules.NNM(f)(x)),
        "alie": lambda x: attacks.ALittleIsEnough(1.5)(x[:-f]),
        "tuned_alie": lambda x: attacks.Optimal_ALittleIsEnough(rules.TrMean(f), [rules.NNM(f)], f)(x[:-f]),
    }


def _byzpy(n, f):
    order, geometric, norm = (
        submodule(f"byzpy.aggregators.{kind}_wise") for kind in ("coordinate", "geometric", "norm")
    )
    pre = submodule("byzpy.pre_aggregators")
    trimmed_mean, nnm = (
        order.CoordinateWiseTrimmedMean(f).aggregate,
        pre.NearestNeighborMixing(f).pre_aggregate,
    )
    return {
        "median": order.CoordinateWiseMedian().aggregate,
        "trimmed_mean": trimmed_mean,
        "meamed": order.MeanOfMedians(f).aggregate,
        "krum": geometric.Krum(f).aggregate,
        "multi_krum": geometric.MultiKrum(f, n - f).aggregate,
        "geometric_median": geometric.GeometricMedian(tol=1e-30, max_iter=8, init="mean").aggregate,
        "centered_clipping": norm.CenteredClipping(c_tau=100.0, M=3, init="zero").aggregate,
        "mda": geometric.MinimumDiameterAveraging(f).aggregate,
        "smea": geometric.SMEA(f).aggregate,
        "monna": geometric.MoNNA(f).aggregate,
        "cge": norm.ComparativeGradientElimination(f).aggregate,
        "clip": pre.Clipping(100.0).pre_aggregate,
        "arc": pre.ARC(f).pre_aggregate,
        "nnm": nnm,
        "nnm,trimmed_mean": lambda rows: trimmed_mean(nnm(rows)),
    }


def _torch(n, f):
    import torch

    def top_k(x, fraction):
        indices = x.abs().topk(int(fraction * x.shape[1]), dim=1, sorted=False).indices
        return torch.zeros_like(x).scatter_(1, indices, x.gather(1, indices))

    kernels = {f"top_k {share:.0%}": functools.partial(top_k, fraction=share) for share in (0.01, 0.1)}
    if not installed("byzfl"):
        kernels["median"] = lambda x: x.sort(dim=0).values[(n - 1) // 2 : n // 2 + 1].mean(dim=0)
        kernels["trimmed_mean"] = lambda x: x.sort(dim=0).values[f : n - f].mean(dim=0)
    return kernels


class Offer(NamedTuple):
    """A peer's version of some work, and how to turn a matrix of torch's into what it takes."""

    label: str
    work: Callable[[Any], Any]
    form: Callable[[Any], Any] = lambda matrix: matrix

    def on(self, stack) -> Callable[[], Any]:
        argument = self.form(to_tensor(stack))
        return lambda: finished(self.work(argument))

    def on_state_dicts(self, model, trained):
        """The next model, as a user of the peer would get it: flatten, subtract, aggregate and cut up."""
        import torch

        start = torch.cat([layer.ravel() for layer in model.values()])
        deltas = torch.stack(
            [torch.cat([layer.ravel() for layer in one.values()]) - start for one in trained]
        )
        new = start + torch.as_tensor(self.work(self.form(deltas)), dtype=start.dtype)
        parts = zip(model.items(), new.split([layer.numel() for layer in model.values()]), strict=True)
        return {name: part.view_as(layer) for (name, layer), part in parts}


def offers(name, n, f) -> list[Offer]:
    """Every installed peer's version of the rule or attack `name`."""
    if not installed("torch"):
        return []
    tables = [("torch", _torch(n, f))]
    if installed("byzfl"):
        tables += [("ByzFL torch", _byzfl(f)), ("ByzFL NumPy", _byzfl(f), to_numpy)]
    if installed("byzpy"):
        tables += [("ByzPy", _byzpy(n, f), list)]
    return [Offer(label, table[name], *form) for label, table, *form in tables if name in table]


def calls(name, stack, f):
    return [(offer.label, offer.on(stack)) for offer in offers(name, len(stack), f)]
