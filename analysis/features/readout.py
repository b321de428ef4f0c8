"""What a classifier's last linear layer receives, and what it predicts."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.progress import progress
from analysis.runtime import require_memory


def read_out(model: nn.Module, data: Any, *, batch_size: int = 1024) -> tuple[Tensor, Tensor]:
    """The penultimate activations (example, unit) and the predicted class of each example."""
    activations, predictions, _ = read_out_all([model], data, batch_size)
    return activations[0], predictions[0]


def read_out_all(
    models: Sequence[nn.Module], data: Any, batch_size: int
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """Each model's activations, predictions(model, example) and the labels, if there are any.

    The data is read once, so a shuffling loader still shows every model the same examples.
    """
    if not models:
        raise ValueError("The list of models is empty. Give at least two.")
    parts: list[list[Tensor]] = [[] for _ in models]
    predictions: list[Tensor] = []
    labels = []
    with ExitStack() as stack:
        borrowed = [stack.enter_context(probing.borrowed(model)) for model in models]
        for batch in progress(probing.batches(data, batch_size), "activations"):
            outputs = [_read(model, batch.inputs) for model in borrowed]
            device = outputs[0][0].device
            if not predictions:
                n_bytes = sum(rows[0].nbytes for rows, _ in outputs) * probing.known_size(data)
                require_memory(n_bytes, device, "Holding the activations", "Use fewer examples.")
            for part, (rows, _) in zip(parts, outputs, strict=True):
                part.append(rows)
            predictions.append(torch.stack([classes.to(device) for _, classes in outputs]))
            labels.append(batch.labels)
    activations = [torch.cat(parts.pop(0)) for _ in models]  # Frees each model's parts in turn.
    labelled = all(probing.tensors_in(y) and not isinstance(y, dict | tuple) for y in labels)
    truth = torch.cat([*map(probing.as_tensor, labels)]) if labelled else None
    return activations, torch.cat(predictions, dim=1), truth


def _read(model: nn.Module, inputs: Any) -> tuple[Tensor, Tensor]:
    last: dict[str, Tensor] = {}

    def see(call: probing.FunctionCall) -> None:
        if call.function == "linear":
            last["input"] = call.argument(0, "input")

    with probing.watching_functions(model, see):
        scores = probing.run(model, inputs)
    received = last.get("input")
    if received is None or scores.ndim != 2 or len(received) != len(scores):
        raise ValueError(
            "read_out needs a classifier that ends in a linear layer and gives (example, "
            "class) scores. Collect this model's activations yourself."
        )
    classes = scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).long()
    return received.flatten(1).clone(), classes
