"""Borrow any ordinary model, feed it, look inside it, and give it back unchanged."""

from analysis.probing.batches import (
    Batch,
    as_tensor,
    batches,
    count_examples,
    known_size,
    mapped,
    rebatched,
    tensors_in,
)
from analysis.probing.borrowing import borrowed, eager, refuse_opaque, unwrap
from analysis.probing.calling import call, main_tensor, placed, placement, run, score
from analysis.probing.layouts import as_rows, example_axes
from analysis.probing.watching import (
    FunctionCall,
    Labels,
    check_layer_names,
    watching_functions,
    watching_layers,
)

__all__ = [
    "Batch",
    "FunctionCall",
    "Labels",
    "as_rows",
    "as_tensor",
    "batches",
    "borrowed",
    "call",
    "check_layer_names",
    "count_examples",
    "eager",
    "example_axes",
    "known_size",
    "main_tensor",
    "mapped",
    "placed",
    "placement",
    "rebatched",
    "refuse_opaque",
    "run",
    "score",
    "tensors_in",
    "unwrap",
    "watching_functions",
    "watching_layers",
]
