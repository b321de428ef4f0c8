"""Take a fixed sample of someone's data, and leave the order of their batches as it would be."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader

from analysis import checks, probing
from analysis.probing import Batch


def first_examples(data: Any, count: int) -> Batch:
    """Copies of the first examples, fewer where the batches change their shape."""
    checks.whole("n_examples", count, least=4)
    with ExitStack() as stack:
        if isinstance(data, DataLoader):
            sampler = getattr(data.batch_sampler, "sampler", data.sampler)
            for source in filter(None, [data.generator, getattr(sampler, "generator", None)]):
                stack.callback(source.set_state, source.get_state())
            # Workers that persist would keep the seeds of this pass.
            stack.callback(setattr, data, "_iterator", data._iterator)
            data._iterator = None
        sample = next(probing.batches([next(probing.rebatched(data, count, 0))], count))
    return Batch(*probing.mapped(lambda tensor: torch.clone(tensor.detach()), sample))
