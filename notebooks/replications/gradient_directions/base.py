"""The study, and the parameters that most of its experiments read.

The paper's text is not available. We have its abstract and its reviews, so every formula is our
reconstruction. In all these modules a is the gradient of the training loss, b that of the test
loss, and c = (1 − λ) a + λ b the gradient on all data, of which a share λ is test data.
"""

from analysis.notebook import Replication
from replications.common import add_common_parameters

study = Replication(
    "gradient_directions", key="bias", takes=["texts", "several labels", "real targets"]
)
add_common_parameters(study)
study.parameter("experiments", ["bias", "decomposed", "leak", "convex"], "Or all.")
study.parameter("dataset", "fashion-mnist-14", "Images to frame, or a file or folder of your own.")
study.parameter(
    "model", "mlp", "A class or function, a zoo or torchvision name, or file.py:factory."
)
study.parameter(
    "repeats", 5, "Runs with fresh weights and data. Below 3, statistical claims are inconclusive."
)
study.parameter("labels", None, "The label column of a table or .npz file, or two of them.")
study.parameter(
    "image_size", 64, "To which image files are scaled and cropped. auto keeps small ones."
)
study.parameter("text_length", 100, "Tokens kept of each text.")
study.parameter("estimate", False, "Whether to report the expected time and memory.")
