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
from analysis.probing.substituting import (
    MOVED,
    FromLayer,
    at_layer,
    first_embedding,
    from_layer,
    layer_output,
    own_names,
)
from analysis.probing.watching import (
    FunctionCall,
    Labels,
    Reached,
    check_layer_names,
    watching_functions,
    watching_layers,
)

__all__ = [
    "MOVED",
    "Batch",
    "FromLayer",
    "FunctionCall",
    "Labels",
    "Reached",
    "as_rows",
    "as_tensor",
    "at_layer",
    "batches",
    "borrowed",
    "call",
    "check_layer_names",
    "count_examples",
    "eager",
    "example_axes",
    "first_embedding",
    "from_layer",
    "known_size",
    "layer_output",
    "main_tensor",
    "mapped",
    "own_names",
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
