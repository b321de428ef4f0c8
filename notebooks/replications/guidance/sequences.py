"""What the tasks on sequences have in common.

Unless `sequence_examples` is set, every batch of a synthetic task is new, so nothing can be
overfitted and any gain is one of optimisation. Every recurrent layer starts from a zero state, so
none sees the future.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor, nn

from analysis import models, training
from analysis.data import Split
from analysis.notebook import Setting, kinds
from analysis.runtime import derive_seed
from replications.guidance.base import study
from replications.guidance.tasks import Budget, Examples

study.parameter(
    "rnn_width", 64, "Units in each layer of the RNNs in copy_paste and parity.", kinds.Whole
)
study.parameter(
    "transformer_width", 32, "Of the transformers in copy_paste and parity.", kinds.Whole
)
study.parameter("transformer_depth", 2, "Layers of the transformers that guide.", kinds.Whole)
study.parameter("heads", 4, "Attention heads of a transformer.", kinds.Whole)
study.parameter(
    "shared_layers",
    False,
    "Whether the transformers in copy_paste and parity reuse one layer.",
    kinds.Flag,
)
study.parameter(
    "sequence_examples",
    None,
    "Size of a fixed training set in copy_paste and parity. None draws every batch anew.",
    kinds.optional(kinds.whole(4)),
)
study.parameter("sequence_batch_size", 32, "Sequences in a step.", kinds.whole(4))
study.parameter(
    "sequence_lr",
    0.003,
    "With AdamW, for a sequence model that has no rate of its own.",
    kinds.Positive,
)
study.parameter(
    "sequence_schedule",
    "trapezoid",
    "Of every sequence model's learning rate.",
    kinds.choice(training.SCHEDULES),
)
study.parameter(
    "clip",
    1.0,
    "The largest norm of a sequence model's gradient, or None.",
    kinds.optional(kinds.Positive),
)

Generate = Callable[..., tuple[Tensor, Tensor]]


def generated(
    generate: Generate, lengths: list[int], seed: int, n: int, purpose: str | int
) -> tuple[Tensor, Tensor]:
    return generate(n, min(lengths), max(lengths), seed=derive_seed(seed, purpose))


def synthetic_batches(
    p: Setting, seed: int, generate: Generate, lengths: list[int]
) -> Split | Iterator[tuple[Tensor, Tensor]]:
    if p.sequence_examples:
        return Split(*generated(generate, lengths, seed, p.sequence_examples, "seen"))
    return map(partial(generated, generate, lengths, seed, p.sequence_batch_size), count())


def synthetic_examples(p: Setting, seed: int, generate: Generate, lengths: list[int]) -> Examples:
    return Examples(
        seen=Split(*generated(generate, lengths, seed, p.sequence_examples or p.n_test, "seen")),
        test=Split(*generated(generate, lengths, seed, p.n_test, "test")),
        validation=Split(*generated(generate, lengths, seed, p.n_validation, "held")),
    )


def sequence_budget(
    p: Setting, steps: int, lr: float | None = None, clip: float | None = None
) -> Budget:
    budget = {"steps": steps, "lr": lr or p.sequence_lr, "batch_size": p.sequence_batch_size}
    return budget | {"optimizer": "adamw", "clip": clip or p.clip, "schedule": p.sequence_schedule}


def transformer(
    p: Setting,
    vocabulary: int,
    outputs: int,
    depth: int | None = None,
    heads: int | None = None,
    **design: Any,
) -> nn.Module:
    design |= {"depth": depth or p.transformer_depth, "heads": heads or p.heads}
    return models.Transformer(vocabulary, outputs, **design)


def encoder(
    p: Setting, vocabulary: int, outputs: int, width: int | None = None, **design: Any
) -> nn.Module:
    design |= {"width": width or p.transformer_width, "shared": p.shared_layers}
    return transformer(p, vocabulary, outputs, **design)
