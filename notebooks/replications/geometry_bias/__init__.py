"""Which input directions can an architecture learn from? After Movahedi et al. (2025)."""

from replications.geometry_bias.base import study
from replications.geometry_bias.spectra import spectrum, along_the_spectrum
from replications.geometry_bias.donuts import donut
from replications.geometry_bias.random_data import memorisation, data_size
from replications.geometry_bias.designs import architectures, pooling_
from replications.geometry_bias.one_direction import eigen_index, learning_rate, underparameterised
from replications.geometry_bias.two_cues import simplicity
from replications.geometry_bias.large_probes import unit_probes
from replications.geometry_bias.theorems import theorem_mlp, theorem_conv
from replications.geometry_bias.other_networks import conjecture
from replications.geometry_bias.during_training import tracking
from replications.geometry_bias.real_features import real_index, fourier
from replications.geometry_bias.removing import unseen_removal, removal
from replications.geometry_bias.dropping import pruning, accumulated_delta
from replications.geometry_bias.rotating import conditioning
from replications.geometry_bias.searching import search

__all__ = [
    "accumulated_delta",
    "along_the_spectrum",
    "architectures",
    "conditioning",
    "conjecture",
    "data_size",
    "donut",
    "eigen_index",
    "fourier",
    "learning_rate",
    "memorisation",
    "pooling_",
    "pruning",
    "real_index",
    "removal",
    "search",
    "simplicity",
    "spectrum",
    "study",
    "theorem_conv",
    "theorem_mlp",
    "tracking",
    "underparameterised",
    "unit_probes",
    "unseen_removal",
]
