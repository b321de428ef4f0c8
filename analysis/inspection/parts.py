"""The parts of an example that a model might lean on, as G proposes them, and how to swap each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from analysis.data.containers import listed
from analysis.inspection.subject import Subject

_CELLS = 32  # Along an image's side. A part is made of these.
_FAINT = 0.02  # A place with less than this share of the highest weight joins no part.
_WIDE = 50  # Columns, from which several may be one part.


@dataclass(eq=False)
class Pool:
    """Some `rows` of a scan, as fed. `classes` are their labels, or the fifths of a real target."""

    subject: Subject
    rows: Tensor
    x: Tensor
    y: Tensor
    classes: Tensor
    outputs: Tensor
    known: dict[int, Tensor] = field(default_factory=dict)  # The slopes that were needed so far.

    @property
    def slopes(self) -> Tensor:
        rows = self.rows.tolist()
        if new := {row: x for row, x in zip(rows, self.x, strict=True) if row not in self.known}:
            found = self.subject.slopes(self.subject.model, torch.stack([*new.values()]))
            self.known.update(zip(new, found.float(), strict=True))
        return torch.stack([self.known[row] for row in rows])

    def __getitem__(self, some: Tensor | slice) -> "Pool":
        names = "rows", "x", "y", "classes", "outputs"
        return replace(self, **{name: getattr(self, name)[some] for name in names})


Swap = Callable[[Pool, Pool], Tensor]  # Gives the first examples, with that part of the second.


class Part(NamedTuple):
    """`control` swaps the part of the same kind and size that G would propose next.

    Of a column's variance the classes explain a share, which is `telling` more than for any other.
    """

    kind: str
    name: str
    swap: Swap
    control: Swap | None = None
    mask: Tensor | None = None
    remove: Callable[[Pool], Tensor] | None = None  # Unless the mean example's part is neutral.
    telling: float = 0


def proposed(pool: Pool, texts: Pool, label: int | None = None) -> Iterator[Part]:
    """One of each kind, for all classes or for this one. Words are counted in the `texts`."""
    subject, x = pool.subject, pool.x
    labels = pool.classes.unique().tolist() if label is None else [label]
    if subject.data.vocabulary:
        yield _words(pool, texts, labels)
        return
    chosen = torch.isin(pool.classes, pool.classes.new_tensor(labels))
    offsets, slopes = x - (mean := x.mean(0)), pool[chosen].slopes
    members = [pool.classes == own for own in labels]
    between = sum(offsets[own].mean(0).square() * own.sum() for own in members) / chosen.sum()
    sensitivity = slopes.square().mean(0)  # The diagonal of G.
    if x.ndim == 2:
        if label is None:
            yield from _column(subject, sensitivity, between, offsets.square().mean(0))
        if x.shape[1] >= _WIDE:
            yield _place("columns", sensitivity * between, 0.06, subject.columns)
        if not subject.is_table:
            yield from _statistics(pool)
        return
    yield (place := _place("place", sensitivity * between, 0.06))
    yield from _statistics(pool)
    yield from _frequencies(slopes, offsets[chosen])
    if subject.is_of_images:
        swap, control = (partial(_swap_windows, mean, rank) for rank in (0, 1))
        name = "a small patch, wherever it lies"
        yield Part("patch", name, swap, control, remove=partial(_blank_window, mean))
    elif x.shape[1] > 1:
        yield _channel(sensitivity * offsets[chosen].square().mean(0))
    region = _place("region", sensitivity * between, 0.2)
    if region.name != place.name:  # Where all other places are faint, the two are the same.
        yield region


def _swap_places(mask: Tensor, own: Pool, donors: Pool) -> Tensor:
    return donors.x.where(mask, own.x)


def _masked(kind: str, name: str, mask: Tensor, control: Tensor) -> Part:
    return Part(kind, name, partial(_swap_places, mask), partial(_swap_places, control), mask)


def _column(
    subject: Subject, sensitivity: Tensor, between: Tensor, variance: Tensor
) -> Iterator[Part]:
    """The categories of one column of the file go together."""
    names = [name.partition(" = ")[0] for name in subject.columns]
    numbers = {name: i for i, name in enumerate(dict.fromkeys(names))}
    owners = variance.new_tensor([numbers[name] for name in names], dtype=torch.long)
    if len(numbers) == 1:
        return
    # A column may leak the label only together with another, so all its variance counts.
    first, second = owners.bincount(sensitivity * (variance + between)).topk(2).indices.tolist()
    explained = (owners.bincount(between) / owners.bincount(variance)).nan_to_num(0)
    telling = explained[first] - explained.index_fill(0, owners.new_tensor(first), 0).max()
    name = f"the column {[*numbers][first]!r}" if subject.data.columns else [*numbers][first]
    part = _masked("column", name, owners == first, owners == second)
    yield part._replace(telling=telling.item())


def _channel(weights: Tensor) -> Part:
    first, second = weights.flatten(1).sum(1).topk(2).indices
    channels = torch.arange(len(weights), device="cpu").view(-1, *[1] * (weights.ndim - 1))
    channels = channels.expand_as(weights)
    return _masked("channel", f"channel {first}", channels == first, channels == second)


def _heaviest(weights: Tensor, costs: Tensor, budget: float) -> tuple[Tensor, Tensor]:
    """The coordinates with the most weight for their cost, and the next ones of that cost."""
    worth, order = (weights / costs).flatten().sort(descending=True, stable=True)
    spent = costs.flatten()[order].cumsum(0)
    last = max(min(int((spent < budget).sum()), int((worth > _FAINT * worth[0]).sum()) - 1), 0)
    ranks = order.argsort().view_as(weights)
    end = max(int((spent <= 2.001 * spent[last]).sum()), last + 2)
    return ranks <= last, (ranks > last) & (ranks < end)


def _place(kind: str, weights: Tensor, share: float, columns: list[str] | None = None) -> Part:
    shape = weights.shape
    if len(shape) == 3:
        cells = min(shape[1], _CELLS), min(shape[2], _CELLS)
        weights = functional.adaptive_avg_pool2d(weights.sum(0, keepdim=True), cells)
    mask, control = _heaviest(weights, torch.full_like(weights, 1 / weights.numel()), share)
    if columns:
        ranked = weights.argsort(descending=True)[: mask.sum()].tolist()
        return _masked(kind, listed((columns[i] for i in ranked), 3, str), mask, control)
    if len(shape) != 3:
        channels, steps = mask.flatten(1).nonzero().T
        where = listed(channels.unique().tolist(), 3, str)
        name = f"{len(steps)} values between the steps {steps.min()} and {steps.max()}"
        if len(steps) == 1:
            name = f"the value at step {steps[0]}"
        return _masked(kind, f"{name}, in channel {where}", mask, control)
    name = f"{mask.float().mean():.0%} of the pixels, {_whereabouts((weights * mask)[0])}"
    resized = (functional.interpolate(own[None].float(), shape[1:])[0] for own in (mask, control))
    return _masked(kind, name, *(own.bool().expand(shape) for own in resized))


def _whereabouts(weights: Tensor) -> str:
    """In which third of the rows and of the columns they lie, as far as they lie in one."""
    words = []
    for sums, names in [(weights.sum(1), "top - bottom"), (weights.sum(0), "left - right")]:
        thirds = (3 * (torch.arange(len(sums), device="cpu") + 0.5) / len(sums)).long()
        share, third = (thirds.bincount(sums) / sums.sum()).max(0)
        words.append(names.split()[third] if share > 0.6 else "")
    if words == ["-", "-"]:
        return "in the centre"
    if sides := " ".join(word for word in words if word.isalpha()):
        return f"at the {sides}"
    return "across the middle" if "-" in words else "in several places"


def _statistics(pool: Pool) -> Iterator[Part]:
    axes = tuple(range(2, pool.x.ndim)) or (1,)

    def spread(x: Tensor) -> Tensor:
        return x.std(axes, keepdim=True, correction=0)

    def swap_level(own: Pool, donors: Pool) -> Tensor:
        return own.x + (donors.x - own.x).mean(axes, keepdim=True)

    def with_spread(wanted: Tensor, own: Pool) -> Tensor:
        mean = own.x.mean(axes, keepdim=True)
        return mean + (own.x - mean) * wanted / spread(own.x).clamp_min(1e-12)

    def swap_spread(own: Pool, donors: Pool) -> Tensor:
        return with_spread(spread(donors.x), own)

    names = "the mean level of its values", "the spread of its values"
    if pool.subject.is_of_images:
        names = f"the mean {'brightness' if pool.x.shape[1] == 1 else 'colour'}", "the contrast"
    yield Part("level", names[0], swap_level)
    yield Part("spread", names[1], swap_spread, remove=partial(with_spread, spread(pool.x).mean(0)))


def _frequencies(slopes: Tensor, offsets: Tensor) -> Iterator[Part]:
    """Low frequencies draw the outlines of things, and are left alone."""
    sides, axes = offsets.shape[2:], tuple(range(2, offsets.ndim))

    def power(x: Tensor) -> Tensor:
        found = torch.fft.rfftn(x, dim=axes).abs().square().sum(0)
        return found.sum(0, keepdim=True) if len(sides) > 1 else found

    def swap(mask: Tensor, own: Pool, donors: Pool) -> Tensor:
        change = torch.fft.rfftn(donors.x - own.x, dim=axes) * mask
        return own.x + torch.fft.irfftn(change, sides, axes)

    steps = [torch.fft.fftfreq(side, device="cpu") for side in sides[:-1]]
    steps.append(torch.fft.rfftfreq(sides[-1], device="cpu"))
    cycles = torch.stack(torch.meshgrid(*steps, indexing="ij")).norm(dim=0)  # For each step.
    lowest, variance = min(0.2, 12 / max(sides)), power(offsets)
    if (weights := power(slopes) * variance * (cycles > lowest)).any():
        costs = (variance / variance.sum() + 1 / variance.numel()) / 2
        mask, control = _heaviest(weights, costs, 0.06)
        period = 1 / cycles.expand_as(weights).flatten()[weights.argmax()]
        name = (
            f"a ripple that repeats about every {period:.2g} {'pixels' if sides[1:] else 'steps'}"
        )
        yield Part("ripple", name, partial(swap, mask), partial(swap, control))
        yield Part("grain", "the fine grain", partial(swap, cycles > 1.5 * lowest))


def _window(mean: Tensor, rank: int, pool: Pool) -> Tensor:
    """In each image, the square that adds most to its answer, or else the next one."""
    cells = min(mean.shape[1], _CELLS), min(mean.shape[2], _CELLS)
    weights = (pool.slopes * (pool.x - mean)).sum(1, keepdim=True)
    reach = max(1, min(cells) // 10)
    square = 2 * reach + 1, 1, reach
    weights = functional.avg_pool2d(functional.adaptive_avg_pool2d(weights, cells), *square)
    for _ in range(rank + 1):
        centre = functional.one_hot(weights.flatten(1).argmax(1), math.prod(cells))
        found = functional.max_pool2d(centre.view_as(weights).float(), *square)
        weights = weights.masked_fill(functional.max_pool2d(found, *square) > 0, -math.inf)
    return functional.interpolate(found, mean.shape[1:]).bool()


def _swap_windows(mean: Tensor, rank: int, own: Pool, donors: Pool) -> Tensor:
    return donors.x.where(_window(mean, rank, own) | _window(mean, rank, donors), own.x)


def _blank_window(mean: Tensor, own: Pool) -> Tensor:
    return mean.where(_window(mean, 0, own), own.x)


def _words(pool: Pool, texts: Pool, labels: list[int]) -> Part:
    """Those that move the output, and are commoner in one class than in the others."""
    subject, (tokens, counted) = pool.subject, texts.x.unique(return_inverse=True)
    effects = torch.ones_like(pool.x, dtype=torch.float32)
    if (slopes := pool.slopes).shape[:-1] == pool.x.shape:  # Unless the embedding pools the words.
        effects = (slopes * subject.embedded(subject.model, pool.x)).sum(2).abs().float()
    seen, n_tokens = pool.x.flatten(), int(max(tokens.max(), pool.x.max())) + 1
    effect = (seen.bincount(effects.flatten(), n_tokens) / seen.bincount(None, n_tokens))[tokens]
    effect = effect.nan_to_num(effect.nanmedian().item())
    effect[tokens == subject.data.padding] = 0
    has = effects.new_zeros(len(counted), len(tokens)).scatter_(1, counted, 1.0)
    first, second = [], []
    for is_own in (texts.classes == label for label in labels):
        weights, order = (effect * (has[is_own].mean(0) - has[~is_own].mean(0))).sort(0, True)
        n = 1 if labels[1:] else max(1, int((weights[:4] > weights[0] / 2).sum()))
        first += tokens[order[:n]].tolist()
        second += tokens[order[n : 2 * n]].tolist()
    words = [subject.spelt([token]) for token in dict.fromkeys(first)]
    name = f"the {'words' if words[1:] else 'word'} {listed(words, 5)}"
    swap, control = (partial(_swap_words, {*own}) for own in (first, second))
    return Part("words", name, swap, control, remove=partial(swap, donors=None))


def _swap_words(words: set[int], own: Pool, donors: Pool | None) -> Tensor:
    """A text loses those that it has, and gains the donor's at their places."""
    padding, width = own.subject.data.padding, own.subject.data.shape[0]
    pads_left, texts = bool((own.x[:, 0] == padding).any()), []
    for i, tokens in enumerate(own.x.tolist()):
        text = [token for token in tokens if token != padding]
        text = [token for token in text if token not in words] or text[:1]
        given = [token for token in donors.x[i].tolist() if token != padding] if donors else []
        for place, token in enumerate(given):
            if token in words:
                text.insert(min(place, len(text) - 1), token)  # The last token may end the text.
        text = text if len(text) <= width else text[: width - 1] + text[-1:]
        filling = [padding] * (width - len(text))
        texts.append(filling + text if pads_left else text + filling)
    return own.x.new_tensor(texts)
