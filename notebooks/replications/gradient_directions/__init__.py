"""Does the training gradient serve unseen combinations? After OpenReview P2AD80rFNu."""

from replications.gradient_directions.base import study
from replications.gradient_directions.tasks import combinations
from replications.gradient_directions.ordinary import bias
from replications.gradient_directions.separate import decomposed, leak_, decomposed_text
from replications.gradient_directions.standard import architectures_, all_pairs, growth
from replications.gradient_directions.conflict import negative_delta, test_loss
from replications.gradient_directions.necessity import tile, seen_inputs
from replications.gradient_directions.paths import convex, local_to_global
from replications.gradient_directions.rules import variants
from replications.gradient_directions.steering import remedies
from replications.gradient_directions.explorers import plane, by_layer

__all__ = [
    "all_pairs",
    "architectures_",
    "bias",
    "by_layer",
    "combinations",
    "convex",
    "decomposed",
    "decomposed_text",
    "growth",
    "leak_",
    "local_to_global",
    "negative_delta",
    "plane",
    "remedies",
    "seen_inputs",
    "study",
    "test_loss",
    "tile",
    "variants",
]
