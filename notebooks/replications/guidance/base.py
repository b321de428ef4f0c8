"""The study, and the parameters that most of its experiments read.

A target is the network that is trained. A guide is a frozen network of another architecture, whose
hidden layers the target's are pulled towards. For a regression, R² takes the place of accuracy.
"""

from analysis.notebook import Replication, kinds
from replications.common import add_common_parameters

study = Replication("guidance", key="guides", takes=["streamed images", "texts", "real targets"])
add_common_parameters(study)
study.parameter("experiments", ["guides", "auxiliary", "probes"], "Or all.")
study.parameter(
    "repeats", 10, "Runs with fresh weights and data. Below 3, statistical claims are inconclusive."
)
study.parameter(
    "n_validation",
    500,
    "Size of the validation set, which chooses checkpoints and rates.",
    kinds.Whole,
)
study.parameter("n_test", 1000, "Size of the test set.", kinds.whole(4))
study.parameter(
    "image_size", 224, "To which image files are scaled and cropped. auto keeps small ones."
)
study.parameter("estimate", False, "Whether to report the expected time and memory.")
