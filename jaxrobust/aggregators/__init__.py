"""Rules, which turn a stack into one update, and pre-aggregators, which turn it into another stack."""

from jaxrobust.aggregators.bulyan import Bulyan, bulyan
from jaxrobust.aggregators.centered_clipping import CenteredClipping, centered_clipping
from jaxrobust.aggregators.clipping import (
    ARC,
    Clip,
    ClippedMean,
    arc,
    clip,
    clipped_mean,
)
from jaxrobust.aggregators.coordinatewise import (
    Condense,
    MeaMed,
    Median,
    Phocas,
    SignMajority,
    TrimmedMean,
    condense,
    meamed,
    median,
    phocas,
    sign_majority,
    trimmed_mean,
)
from jaxrobust.aggregators.flame import FLAME, flame
from jaxrobust.aggregators.fltrust import FLTrust, fltrust
from jaxrobust.aggregators.geometric_median import GeometricMedian, geometric_median
from jaxrobust.aggregators.history import FoolsGold, Momentum
from jaxrobust.aggregators.krum import Krum, MultiKrum, krum, multi_krum
from jaxrobust.aggregators.means import FiniteMean, Mean, NanMean, finite_mean, mean, nan_mean
from jaxrobust.aggregators.mixing import NNM, Bucketing, bucketing, nnm
from jaxrobust.aggregators.nearest import CGE, Aksel, MoNNA, aksel, cge, monna
from jaxrobust.aggregators.signguard import SignGuard, signguard
from jaxrobust.aggregators.spectral import CAF, DnC, caf, dnc
from jaxrobust.aggregators.subsets import MDA, SMEA, mda, smea

__all__ = [
    "ARC",
    "CAF",
    "CGE",
    "FLAME",
    "MDA",
    "NNM",
    "SMEA",
    "Aksel",
    "Bucketing",
    "Bulyan",
    "CenteredClipping",
    "Clip",
    "ClippedMean",
    "Condense",
    "DnC",
    "FLTrust",
    "FiniteMean",
    "FoolsGold",
    "GeometricMedian",
    "Krum",
    "MeaMed",
    "Mean",
    "Median",
    "MoNNA",
    "Momentum",
    "MultiKrum",
    "NanMean",
    "Phocas",
    "SignGuard",
    "SignMajority",
    "TrimmedMean",
    "aksel",
    "arc",
    "bucketing",
    "bulyan",
    "caf",
    "centered_clipping",
    "cge",
    "clip",
    "clipped_mean",
    "condense",
    "dnc",
    "finite_mean",
    "flame",
    "fltrust",
    "geometric_median",
    "krum",
    "mda",
    "meamed",
    "mean",
    "median",
    "monna",
    "multi_krum",
    "nan_mean",
    "nnm",
    "phocas",
    "sign_majority",
    "signguard",
    "smea",
    "trimmed_mean",
]
