"""Borrow any ordinary model, feed it, look inside it, and give it back unchanged."""

from analysis.probing.batches import (
    batches,
    indexed,
    is_held,
    known_size,
    own_batches,
    rebatched,
)
from analysis.probing.borrowing import borrowed, eager, refuse_opaque, unwrap
from analysis.probing.calling import arguments, call, main_tensor, placed, placement, run, score
from analysis.probing.inferring import UnclearTaskError, infer_task, kind_of_values
from analysis.probing.layouts import as_rows, by_example, example_axes
from analysis.probing.losses import Loss
from analysis.probing.nested import (
    MOVED,
    UNSCORED,
    Batch,
    as_tensor,
    count_examples,
    mapped,
    rows_of,
    tensors_in,
)
from analysis.probing.origins import traced
from analysis.probing.padding import joined, real_positions
from analysis.probing.parts import Parts
from analysis.probing.positions import Positions, filled
from analysis.probing.rows import Rows
from analysis.probing.sampling import sample
from analysis.probing.scoring import Scoring
from analysis.probing.substituting import (
    FromLayer,
    at_layer,
    first_embedding,
    from_layer,
    layer_output,
    own_names,
)
from analysis.probing.tasks import TASKS, Task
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
    "TASKS",
    "UNSCORED",
    "Batch",
    "FromLayer",
    "FunctionCall",
    "Labels",
    "Loss",
    "Parts",
    "Positions",
    "Reached",
    "Rows",
    "Scoring",
    "Task",
    "UnclearTaskError",
    "arguments",
    "as_rows",
    "as_tensor",
    "at_layer",
    "batches",
    "borrowed",
    "by_example",
    "call",
    "check_layer_names",
    "count_examples",
    "eager",
    "example_axes",
    "filled",
    "first_embedding",
    "from_layer",
    "indexed",
    "infer_task",
    "is_held",
    "joined",
    "kind_of_values",
    "known_size",
    "layer_output",
    "main_tensor",
    "mapped",
    "own_batches",
    "own_names",
    "placed",
    "placement",
    "real_positions",
    "rebatched",
    "refuse_opaque",
    "rows_of",
    "run",
    "sample",
    "score",
    "tensors_in",
    "traced",
    "unwrap",
    "watching_functions",
    "watching_layers",
]
