"""Where does a network put its nonlinearity, and when? After Humayun et al. (2023, 2024)."""

from replications.partition_density.base import base_run, moments, study
from replications.partition_density.descents import phases, robustness, random_points
from replications.partition_density.memorising import train_test, layers, membership
from replications.partition_density.slices import slice_, migration, through_training
from replications.partition_density.validity import exact_check, neighbourhood
from replications.partition_density.architecture import depth_, width_, gelu
from replications.partition_density.regularisers import batch_norm, weight_decay_
from replications.partition_density.objectives import data_size, random_labels, loss_, grokking
from replications.partition_density.unlabelled import byol
from replications.partition_density.forecasting import forecast

__all__ = [
    "base_run",
    "batch_norm",
    "byol",
    "data_size",
    "depth_",
    "exact_check",
    "forecast",
    "gelu",
    "grokking",
    "layers",
    "loss_",
    "membership",
    "migration",
    "moments",
    "neighbourhood",
    "phases",
    "random_labels",
    "random_points",
    "robustness",
    "slice_",
    "study",
    "through_training",
    "train_test",
    "weight_decay_",
    "width_",
]
