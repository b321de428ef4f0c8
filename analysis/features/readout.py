"""What a classifier's last linear layer receives, and what it predicts."""

from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.progress import progress


def read_out(model: nn.Module, data: Any, *, batch_size: int = 1024) -> tuple[Tensor, Tensor]:
    """The penultimate activations (example, unit) and the predicted class of each example."""
    activations, predictions = [], []
    last: dict[str, Tensor] = {}

    def see(call: probing.FunctionCall) -> None:
        if call.function == "linear":
            last["input"] = call.argument(0, "input")

    with probing.borrowed(model) as model:
        for batch in progress(probing.batches(data, batch_size), "activations"):
            with probing.watching_functions(model, see):
                scores = probing.run(model, batch.inputs)
            received = last.pop("input", None)
            if received is None or scores.ndim != 2 or len(received) != len(scores):
                raise ValueError(
                    "read_out needs a classifier that ends in a linear layer and gives (example, "
                    "class) scores. Collect this model's activations yourself."
                )
            activations.append(received.flatten(1).clone())
            predictions.append(
                scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).long()
            )
    return torch.cat(activations), torch.cat(predictions)
