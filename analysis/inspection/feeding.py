"""Find how a model was fed, by trying the usual ways on labelled training examples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from analysis import probing
from analysis.cache import keys
from analysis.data import Split
from analysis.inspection.readers import AsGiven, Reader
from analysis.inspection.subject import Subject
from analysis.models.normalisation import RAW, Normalisation, Scale, Scales, stated_normalisation
from analysis.progress import progress

Interpret = Callable[[Tensor, Tensor], Tensor]  # From outputs and labels to a logit for each class.

_FIRST_ROUND, _MOST_EXAMPLES, _OPERATIONS = 32, 4096, 3e12  # The last bounds a round.
_HOPELESS, _CLEAR = 4, 2  # Standard errors behind the best: in an early round, and in the last.
_SPREAD = 4  # Of the logits when they are compared.
_GAIN, _DECISIVE = 0.02, 0.15  # In score, for an unlikely way: to count, and to win alone.
_UNUSUAL = 0.04  # The gain from a tuned scale which shows that the best usual one is wrong.
_STEPS = 25  # Of that tuning.
_LEAST_SKILL = 0.05  # Of the way from guessing to a perfect score.
_TOLERANCE = 0.01  # In test score, between ways that cannot be told apart.
# Pixels from 0 to 255, and the constants that tutorials give for MNIST and CIFAR-10.
_RARE = [(0, 1 / 255), (0.1307, 0.3081), (0.4914, 0.4822, 0.4465, 0.2023, 0.1994, 0.2010)]


@dataclass(frozen=True)
class Way:
    """Turns a split into the model's inputs. `targets` is the scale of a regression's outputs."""

    reader: Reader = AsGiven()  # noqa: RUF009
    scale: str = "raw"
    normalisation: Normalisation = RAW
    targets: Normalisation = RAW

    def __call__(self, split: Any) -> Tensor:
        return self.normalised(self.reader(split))

    def normalised(self, x: Tensor) -> Tensor:
        return x if self.normalisation == RAW else self.normalisation.apply(x)

    @property
    def options(self) -> str:
        options = self.reader.options | {"input_scale": self.scale}
        return ", ".join(f"{name}={value}" for name, value in options.items())

    @property
    def words(self) -> str:
        named = {
            "raw": "with no normalisation",
            "half": "normalised by a half and a half",
            "imagenet": "normalised as for ImageNet",
            "standardised": "standardised",
            "standardised-numbers": "with the numbers standardised",
            "min-max": "scaled to lie from 0 to 1",
        }
        return f"{self.reader.words}, {named.get(self.scale, f'normalised by {self.scale}')}"


class Trial:
    """Compares ways on as few training examples as tell them apart."""

    def __init__(self, subject: Subject, interpret: Interpret, scale: Scale) -> None:
        self.subject, self.interpret, self.scale = subject, interpret, scale
        self.train = subject.data.train.sample(_MOST_EXAMPLES, subject.seed)
        self._read = lru_cache(1)(lambda reader, start, stop: reader(self.train[start:stop]))
        self._outputs: dict[Way, Tensor] = {}

    def best(self, likely: list[Reader], others: list[Reader]) -> list[Way]:
        """The way that fits best, then those that fit as well. The `others` need a higher score."""
        distinct = self._distinct([*likely, *others])
        likely, others = ([r for r in readers if r in distinct] for readers in (likely, others))
        tied = self._among(likely)
        if others and self.score(tied[0]) < 1 - _GAIN:
            rivals = self._among(others)
            if (gain := self._gain(rivals[0], tied[0])) > _GAIN:
                tied = rivals if gain > _DECISIVE else tied + rivals
        if self.scale == "auto" and self._is_improvable(tied[0]):
            raise ValueError(
                "The model fits its training examples better on an unusual scale than on any usual "
                f"one, of which the best is {tied[0].scale}. Give its means and deviations, or "
                "that name, as input_scale."
            )
        return tied

    def spread(self, tied: list[Way]) -> float:
        """How far the test score depends on the choice among them. Too far is refused."""
        test = self.subject.data.test.sample(2000, self.subject.seed)
        first, widest = self._test_score(tied[0], test) if tied[1:] else 0, 0.0
        for way in tied[1:]:
            widest = max(widest, abs((score := self._test_score(way, test)) - first))
            if widest > max(_TOLERANCE, 1 / len(test)) + 1e-9:
                raise ValueError(
                    "The training examples do not tell how the model was fed. It scores "
                    f"{first:.3f} with {tied[0].options}, and {score:.3f} with {way.options}. Set "
                    "these parameters as in its training."
                )
        return widest

    def require_skill(self, way: Way) -> None:
        """A model at chance confirms no way, unless it gives one answer however it is fed."""
        for n in (256, _MOST_EXAMPLES):
            answers, y = self._answers(way, n), self.train.y[:n]
            if self.subject.data.targets:
                skill = self.score(way, n)
            else:
                chance, is_right = 1 / len(self.subject.data.classes), answers.argmax(1) == y
                by_class = is_right.float() @ (1 / y.bincount()[y]) / len(y.unique())
                skill = (by_class.item() - chance) / (1 - chance)
            if skill > _LEAST_SKILL or (answers == answers[0]).all() or answers.isnan().all():
                return
        raise ValueError(
            "On its training examples the model does no better than guessing, however it is fed. "
            "Check its weights. If they are right, say how it was trained, with input_scale and "
            "label_map, and for images image_size, or for texts tokenizer."
        )

    def score(self, way: Way, n: int = 256) -> float:
        return self.subject.score(self._answers(way, n), self.train.y[:n])

    def _among(self, readers: list[Reader]) -> list[Way]:
        ways = [way for reader in readers for way in self._ways(reader)]
        tied = self._race(ways)
        if self.scale == "auto" and self.subject.is_of_images:
            channels = self._read(tied[0].reader, 0, _FIRST_ROUND).shape[1]
            rare = [_scaled(tied[0], n) for n in _RARE if len(n) in (2, 2 * channels)]
            if self._gain(winner := self._race(rare)[0], tied[0]) > _GAIN:
                return [winner]
        # A model that stopped early can do better on a wrong scale. The two losses then disagree.
        plainly = self._race([way for way in ways if way.reader == tied[0].reader], is_plain=True)
        return tied if tied[0] in plainly else [*dict.fromkeys([*tied, plainly[0]])]

    def _is_improvable(self, way: Way) -> bool:
        if self.score(way) >= 1 - _UNUSUAL:
            return False
        return self._gain(self._tuned(way), way) > _UNUSUAL

    def _tuned(self, way: Way) -> Way:
        """With the shift and the factor, for each colour, that gradient descent finds best."""
        affordable = _OPERATIONS / (3 * _STEPS * replace(self.subject, feed=way).operations)
        some = self.train[-min(len(self.train) // 2, max(8, min(128, int(affordable)))) :]
        x = way(some)
        shape = (x.shape[1], 1, 1) if self.subject.is_of_images else (1,)
        spread = x.std(0).mean()
        shift, growth = (x.new_zeros(shape, requires_grad=True) for _ in range(2))
        optimizer = torch.optim.Adam([shift, growth], 0.1)
        with probing.borrowed(self.subject.model, grad=True) as model:
            for _ in range(_STEPS):
                outputs = probing.run(model, (x - spread * shift) / growth.exp()).cpu()
                optimizer.zero_grad()
                loss = self._loss(self._interpreted(way, outputs, some.y), some.y).mean()
                if loss.requires_grad:
                    loss.backward(inputs=[shift, growth])
                    optimizer.step()
        means, deviations = (x.new_tensor(values) for values in way.normalisation)
        means = means + deviations * spread * shift.flatten()
        return _scaled(way, [*means.tolist(), *(deviations * growth.exp().flatten()).tolist()])

    def _ways(self, reader: Reader) -> list[Way]:
        data, pixels = self.subject.data, self._read(reader, 0, _FIRST_ROUND)[0].numel()
        is_small = isinstance(data.train, Split) and len(data.train) * pixels < 2**28
        x = reader(data.train if is_small else self.train[: 1 + 2**24 // pixels])
        scales = Scales(x, data.train.y if data.targets else None)
        if not isinstance(self.scale, str):
            scales.chosen(self.scale, x.shape[1])
            ways = [_scaled(Way(reader), self.scale)]
        elif self.scale != "auto":
            ways = [Way(reader, self.scale, scales.chosen(self.scale, x.shape[1]))]
        else:
            usual = scales.usual
            ways = [Way(reader, *entry) for entry in usual.items()]
            stated = x.ndim == 4 and stated_normalisation(self.subject.model)
            stated = stated and stated.for_channels(x.shape[1])
            if stated and stated not in usual.values():
                ways.append(_scaled(ways[0], [*stated[0], *stated[1]]))
        targets = [RAW, scales.targets] if scales.targets else [RAW]
        return [replace(way, targets=own) for way in ways for own in targets]

    def _distinct(self, readers: list[Reader]) -> list[Reader]:
        first: dict[str, Reader] = {}
        for reader in readers:
            first.setdefault(keys.of_tensors([self._read(reader, 0, _FIRST_ROUND)]), reader)
        return [*first.values()]

    def _race(self, ways: list[Way], is_plain: bool = False) -> list[Way]:
        """Best first. Each round doubles the examples, and drops the ways that are left behind."""
        n = _FIRST_ROUND
        while len(ways) > 1:
            answers = [self._answers(way, n) for way in progress(ways, "ways to feed")]
            losses = torch.stack([self._loss(own, self.train.y[:n], is_plain) for own in answers])
            order = losses.mean(1).argsort(stable=True)
            behind = losses - losses[order[0]]
            leader = replace(self.subject, feed=ways[order[0]])
            is_last = n >= len(self.train) or n * len(ways) * leader.operations > _OPERATIONS
            error = behind.std(1) / math.sqrt(behind.shape[1])
            stays = behind.mean(1) <= (_CLEAR if is_last else _HOPELESS) * error
            ways = [ways[i] for i in order if stays[i] or i == order[0]]
            if is_last or not behind[stays].any():
                break
            n *= 2
        return ways

    def _gain(self, way: Way, over: Way) -> float:
        """In score, or 0 unless it clearly fits better."""
        if self._race([over, way]) != [way]:
            return 0
        return self.score(way) - max(self.score(over), 0)

    def _loss(self, answers: Tensor, y: Tensor, is_plain: bool = False) -> Tensor:
        """Of each example. Unless it is plain, the logits are first brought to one spread."""
        answers = answers.double()
        if self.subject.data.targets:
            losses = (answers - y.reshape(answers.shape)).square().mean(1)
        elif is_plain:
            losses = cross_entropy(answers, y, reduction="none")
        else:
            # Larger inputs make a network surer, which is no sign that it was trained on them.
            logits = answers - answers.mean(1, keepdim=True)
            logits = _SPREAD * logits / logits.std().clamp_min(1e-30)
            losses = cross_entropy(logits, y, reduction="none")
        return losses.nan_to_num(1e30, 1e30)

    def _answers(self, way: Way, n: int) -> Tensor:
        done = self._outputs.get(way)
        if (start := 0 if done is None else len(done)) < (n := min(n, len(self.train))):
            x = way.normalised(self._read(way.reader, start, n))
            subject = replace(self.subject, feed=AsGiven())
            new = subject.predict(subject.model, Split(x, self.train.y[start:n]))
            self._outputs[way] = new if done is None else torch.cat([done, new])
        return self._interpreted(way, self._outputs[way][:n], self.train.y[:n])

    def _test_score(self, way: Way, test: Any) -> float:
        outputs = replace(self.subject, feed=way).predict(self.subject.model, test)
        return self.subject.score(self._interpreted(way, outputs, test.y), test.y)

    def _interpreted(self, way: Way, outputs: Tensor, y: Tensor) -> Tensor:
        if self.subject.data.targets:
            return way.targets.undo(outputs)
        return self.interpret(outputs, y)


def _scaled(way: Way, numbers: Sequence[float]) -> Way:
    """With these means and then deviations."""
    half, name = len(numbers) // 2, ",".join(f"{number:.8g}" for number in numbers)
    return replace(
        way, scale=name, normalisation=Normalisation(tuple(numbers[:half]), tuple(numbers[half:]))
    )
