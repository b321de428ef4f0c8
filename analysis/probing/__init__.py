"""Borrow any ordinary model, feed it, look inside it, and give it back unchanged."""

# ruff: noqa: F401
from analysis.probing.batches import (
    Parts,
    Rows,
    batches,
    indexed,
    is_held,
    known_size,
    numbered_sample,
    own_batches,
    rebatched,
    sample,
)
from analysis.probing.hooks import (
    FromLayer,
    FunctionCall,
    Labels,
    Reached,
    as_rows,
    at_layer,
    by_example,
    check_layer_names,
    example_axes,
    first_embedding,
    from_layer,
    layer_output,
    own_names,
    traced,
    watching_functions,
    watching_layers,
)
from analysis.probing.model import (
    MOVED,
    UNSCORED,
    Batch,
    arguments,
    as_tensor,
    borrowed,
    call,
    count_examples,
    eager,
    main_tensor,
    mapped,
    placed,
    placement,
    refuse_opaque,
    rows_of,
    run,
    tensors_in,
    unwrap,
)
from analysis.probing.padding import Positions, filled, joined, real_positions
from analysis.probing.scoring import Loss, Scoring
from analysis.probing.tasks import Task, UnclearTaskError, infer_task, kind_of_values
