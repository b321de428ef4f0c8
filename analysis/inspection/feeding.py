"""Find how a model was fed, by trying the usual ways on labelled training examples."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import dropwhile, product, takewhile
from operator import attrgetter
from typing import TypeVar

import torch
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from analysis import probing
from analysis.cache import keys
from analysis.data import Data, Split, images
from analysis.data.images import ImageStream
from analysis.inspection.subject import Examples, Subject
from analysis.models.building import Feed
from analysis.models.normalisation import RAW, Normalisation, Scale, Scales, stated_normalisation
from analysis.progress import progress

Size = tuple[int, int]  # Rows and columns.
Picture = TypeVar("Picture", Tensor, Image)

# What each value of `layout` does to an image.
_IMAGE_LAYOUTS = {
    "stretched": "resized to {}",
    "cropped": "resized to cover {} and cropped",
    "zoomed": "resized to cover 8/7 of {} and cropped",
    "loaded": "of {}, as analysis.data.load reads them",
}
_RARE_SCALES = [
    Normalisation((0,), (1 / 255,)),  # Pixels from 0 to 255.
    Normalisation((0.1307,), (0.3081,)),  # What tutorials give for MNIST, and for CIFAR-10.
    Normalisation((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
]
LAYOUTS = [*_IMAGE_LAYOUTS, "categories-last"]

_USUAL_SIDES = (28, 32, 48, 64, 96, 128, 160, 224, 256)
_LARGEST_SIDE = 640
_FIRST_ROUND, _MOST_EXAMPLES = 32, 4096
_OPERATIONS = 3e12  # Of a round.
_HOPELESS, _CLEAR = 4, 2  # Standard errors behind the best: in an early round, and in the last.
_SPREAD = 4  # Of the logits when they are compared.
_GAIN, _DECISIVE = 0.02, 0.15  # In score, for an unlikely way: to count, and to win alone.
_UNUSUAL = 0.04  # The gain from a tuned scale which shows that the best usual one is wrong.
_STEPS = 25  # Of that tuning.
_LEAST_SKILL = 0.05  # Of the way from guessing to a perfect score.
_TOLERANCE = 0.01  # In test score, between ways that cannot be told apart.


@dataclass(frozen=True, eq=False)
class Reader:
    """Gives a split's inputs before they are normalised. `options` are what selects it."""

    read: Callable[[Examples], Tensor] = attrgetter("x")
    words: str = "the examples"
    layout: str | None = None
    options: Mapping[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Way:
    """Turns a split into the model's inputs. `targets` is the scale of a regression's outputs."""

    reader: Reader
    name: str | None = "raw"  # Of the normalisation, if it has one.
    normalisation: Normalisation = RAW
    targets: Normalisation = RAW

    def __call__(self, split: Examples) -> Tensor:
        return self.normalised(self.reader.read(split))

    def normalised(self, x: Tensor) -> Tensor:
        return x if self.normalisation == RAW else self.normalisation.apply(x)

    @property
    def scale(self) -> str:
        return self.name or ",".join(f"{n:.8g}" for part in self.normalisation for n in part)

    @property
    def options(self) -> str:
        options = {**self.reader.options, "input_scale": self.scale}
        return ", ".join(f"{name}={value}" for name, value in options.items())


class Trial:
    """Compares ways on as few training examples as tell them apart.

    `interpret` takes a classifier's outputs and the labels, and gives a logit for each class.
    """

    def __init__(
        self, subject: Subject, interpret: Callable[[Tensor, Tensor], Tensor], scale: Scale
    ) -> None:
        self.subject, self.interpret, self.scale = subject, interpret, scale
        self.train = subject.data.train.sample(_MOST_EXAMPLES, subject.seed)
        self._read = lru_cache(1)(lambda reader, start, stop: reader.read(self.train[start:stop]))
        self._outputs: dict[Way, Tensor] = {}

    def best(self, likely: list[Reader], others: list[Reader]) -> list[Way]:
        """The way that fits best, then those that fit as well. The `others` need a higher score."""
        distinct: dict[str, Reader] = {}
        for reader in [*likely, *others]:
            distinct.setdefault(keys.of_tensors([self._read(reader, 0, _FIRST_ROUND)]), reader)
        tied = self._among([reader for reader in distinct.values() if reader in likely])
        others = [reader for reader in distinct.values() if reader in others]
        if others and self._score(tied[0]) < 1 - _GAIN:
            rivals = self._among(others)
            if (gain := self._gain(rivals[0], tied[0])) > _GAIN:
                tied = rivals if gain > _DECISIVE else tied + rivals
        may_improve = self.scale == "auto" and self._score(tied[0]) < 1 - _UNUSUAL
        if may_improve and self._gain(self._tuned(tied[0]), tied[0]) > _UNUSUAL:
            raise ValueError(
                "The model fits its training examples better on an unusual scale than on any usual "
                f"one, of which the best is {tied[0].scale}. Give its means and deviations, or "
                "that name, as input_scale."
            )
        return tied

    def spread(self, tied: list[Way]) -> float:
        """How far the test score depends on the choice among them. Too far is refused."""
        test = self.subject.data.test.sample(2000, self.subject.seed)

        def test_score(way: Way) -> float:
            outputs = replace(self.subject, feed=way).predict(test)
            return self.subject.score(self._interpreted(way, outputs, test.y), test.y)

        if len(tied) == 1:
            return 0
        first, widest = test_score(tied[0]), 0.0
        for way in tied[1:]:
            score = test_score(way)
            widest = max(widest, abs(score - first))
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
                skill = self._score(way, n)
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

    def _among(self, readers: list[Reader]) -> list[Way]:
        ways = [way for reader in readers for way in self._ways(reader)]
        tied = self._race(ways)
        best = tied[0]
        if self.scale == "auto" and self.subject.is_of_images:
            channels = self._read(best.reader, 0, _FIRST_ROUND).shape[1]
            fitting = [rare for rare in _RARE_SCALES if len(rare.mean) in (1, channels)]
            rival = self._race([Way(best.reader, None, rare, best.targets) for rare in fitting])[0]
            if self._gain(rival, best) > _GAIN:
                return [rival]
        # A model that stopped early can do better on a wrong scale. The two losses then disagree.
        plainly = self._race([way for way in ways if way.reader == best.reader], is_plain=True)
        return tied if best in plainly else [*dict.fromkeys([*tied, plainly[0]])]

    def _ways(self, reader: Reader) -> list[Way]:
        data = self.subject.data
        pixels = self._read(reader, 0, _FIRST_ROUND)[0].numel()
        is_small = isinstance(data.train, Split) and len(data.train) * pixels < 2**28
        is_small &= self.scale != "raw"  # Which needs no statistics.
        x = reader.read(data.train if is_small else self.train[: 1 + 2**24 // pixels])
        scales = Scales(x, data.train.y if data.targets else None)
        if self.scale == "auto":
            ways = [Way(reader, name, usual) for name, usual in scales.usual.items()]
            stated = stated_normalisation(self.subject.model) if x.ndim == 4 else None
            if stated and stated.for_channels(x.shape[1]) not in scales.usual.values():
                ways.append(Way(reader, None, stated.for_channels(x.shape[1])))
        else:
            name = self.scale if isinstance(self.scale, str) else None
            ways = [Way(reader, name, scales.chosen(self.scale, x.shape[1]))]
        targets = [RAW, scales.targets] if scales.targets else [RAW]
        return [replace(way, targets=own) for way in ways for own in targets]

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
        mean, deviation = x.new_tensor(way.normalisation)
        mean = mean + deviation * spread * shift.flatten()
        deviation = deviation * growth.exp().flatten()
        tuned = Normalisation(tuple(mean.tolist()), tuple(deviation.tolist()))
        return Way(way.reader, None, tuned, way.targets)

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
        return self._score(way) - max(self._score(over), 0)

    def _score(self, way: Way, n: int = 256) -> float:
        return self.subject.score(self._answers(way, n), self.train.y[:n])

    def _loss(self, answers: Tensor, y: Tensor, is_plain: bool = False) -> Tensor:
        """Of each example. Unless it is plain, the logits are first brought to one spread."""
        answers = answers.double()
        if self.subject.data.targets:
            return (answers - y.reshape(answers.shape)).square().mean(1).nan_to_num(1e30, 1e30)
        if not is_plain:
            # Larger inputs make a network surer, which is no sign that it was trained on them.
            answers = answers - answers.mean(1, keepdim=True)
            answers = _SPREAD * answers / answers.std().clamp_min(1e-30)
        return cross_entropy(answers, y, reduction="none").nan_to_num(1e30, 1e30)

    def _answers(self, way: Way, n: int) -> Tensor:
        """On the first `n` examples, of which each goes through the model only once."""
        n = min(n, len(self.train))
        done = self._outputs.get(way, torch.empty(0, device="cpu"))
        if len(done) < n:
            new = self.subject.answers(way.normalised(self._read(way.reader, len(done), n)))
            done = self._outputs[way] = torch.cat([done, new])
        return self._interpreted(way, done[:n], self.train.y[:n])

    def _interpreted(self, way: Way, outputs: Tensor, y: Tensor) -> Tensor:
        if self.subject.data.targets:
            return way.targets.undo(outputs)
        return self.interpret(outputs, y)


def readers(
    model: nn.Module, data: Data, image_size: int | str | None, layout: str
) -> tuple[list[Reader], list[Reader]]:
    """The likely readers whose shape the model takes, and those that need proof.

    A model that takes only flat examples is hooked to flatten them.
    """

    def takes(*shape: int) -> bool:
        try:
            return probing.run(borrowed, torch.zeros(2, *shape, device="cpu")).ndim <= 2
        except Exception:  # Libraries refuse a size in many ways.
            return False

    for is_flat in (False, True):
        hook = model.register_forward_pre_hook(Feed(flat=is_flat), with_kwargs=True)
        with probing.borrowed(model) as borrowed:
            if image_size and len(data.shape) == 3:
                likely, others = _image_readers(data, takes, image_size, layout)
                if likely:
                    return _of_layout(likely, layout), others
            elif takes(*data.shape):
                return _of_layout(_column_readers(data) if image_size else [Reader()], layout), []
        hook.remove()
    return [Reader()], []  # The model's own error will say most.


def preprocessed(prepare: Callable[[Image], Tensor], split: Examples) -> Tensor:
    """The images as the model's own library would `prepare` them."""
    from torchvision.transforms.functional import to_pil_image  # Slow to import.

    if isinstance(split, ImageStream):
        return torch.stack([prepare(images.as_saved(path, split.deep)) for path in split.paths])
    if split.x.min() < 0 or split.x.max() > 1:
        raise ValueError("The model normalises images itself. Give it pixels from 0 to 1.")
    return torch.stack([prepare(to_pil_image((255 * x).round().byte())) for x in split.x])


def own_size(data: Data) -> Size | None:
    """That of the images, if they have one which a model could take."""
    if not isinstance(data.train, ImageStream):
        return data.shape[1], data.shape[2]
    sizes = {*images.sizes(data.train.paths), *images.sizes(data.test.paths)}
    columns, rows = sizes.pop()
    return None if sizes or max(rows, columns) > _LARGEST_SIDE else (rows, columns)


def channel_counts(data: Data) -> list[int]:
    """Grey images may have been fed as RGB, and the reverse."""
    return {1: [1, 3], 3: [3, 1]}.get(data.shape[0], [data.shape[0]])


def column_order(data: Data, layout: str | None) -> list[int]:
    """pandas and scikit-learn put a table's categories after its numbers."""
    is_last = [layout == "categories-last" and " = " in name for name in data.columns or []]
    return sorted(range(len(is_last)), key=is_last.__getitem__)


def _of_layout(readers: list[Reader], layout: str) -> list[Reader]:
    found = [reader for reader in readers if layout == "auto" or reader.layout in (None, layout)]
    if not found:
        raise ValueError(f"The layout {layout} does not apply to these examples. Set it to auto.")
    return found


def _column_readers(data: Data) -> list[Reader]:
    words = {"loaded": "the columns in order", "categories-last": "numbers before categories"}
    orders = {layout: column_order(data, layout) for layout in words}
    if len(data.shape) > 1 or orders["loaded"] == orders["categories-last"]:
        return [Reader()]
    return [
        Reader(partial(_columns, order), words[layout], layout, {"layout": layout})
        for layout, order in orders.items()
    ]


def _columns(order: list[int], split: Examples) -> Tensor:
    return split.x[:, order]


def _image_readers(
    data: Data, takes: Callable[..., bool], image_size: int | str, wanted: str
) -> tuple[list[Reader], list[Reader]]:
    own = own_size(data)
    likely, others = list[Reader](), list[Reader]()
    for channels in channel_counts(data):
        colour = {1: "grey", 3: "RGB"}.get(channels, f"{channels}-channel")
        sizes = _sizes(partial(takes, channels), own, image_size)
        if own and own in sizes and wanted != "auto":
            sizes = [own]
        for size, layout in product(sizes, _IMAGE_LAYOUTS):
            is_square = size[0] == size[1]
            is_untouched = size == own and layout == "stretched"
            if not is_square and layout in ("cropped", "zoomed"):
                continue
            options: dict[str, int | str] = {"image_size": size[0], "layout": layout}
            if is_untouched or not is_square:
                options = {"layout": layout} if layout == "loaded" else {}
            change = "at their own size of {}" if is_untouched else _IMAGE_LAYOUTS[layout]
            words = f"{colour} images {change.format(f'{size[0]} × {size[1]}')}"
            reader = Reader(partial(_images, channels, size, layout), words, layout, options)
            is_likely = is_untouched if own in sizes else layout != "loaded"
            (likely if is_likely or wanted != "auto" else others).append(reader)
    return likely, others


def _sizes(takes: Callable[..., bool], own: Size | None, image_size: int | str) -> list[Size]:
    sides = (image_size,) if isinstance(image_size, int) else _USUAL_SIDES
    usual = [(side, side) for side in sides if takes(side, side)]
    if image_size == "auto" and own and takes(*own):
        return [*dict.fromkeys([own, *usual])]
    if image_size != "auto" or len(usual) > 2:
        return usual
    # A dense layer fixes the size, up to what pooling rounds away.
    large_enough = dropwhile(lambda side: not takes(side, side), range(2, _LARGEST_SIDE))
    return [(side, side) for side in takewhile(lambda side: takes(side, side), large_enough)]


def _images(channels: int, size: Size, layout: str, split: Examples) -> Tensor:
    """As torchvision's ImageFolder and transforms give them, except in the layout "loaded"."""
    from torchvision.transforms import functional  # Slow to import.

    def transformed(image: Picture) -> Picture:
        has = functional.get_dimensions(image)[0]
        if has == 3 and channels == 1:
            image = functional.rgb_to_grayscale(image)
        elif has == 1 and channels == 3 and isinstance(image, Tensor):
            image = image.repeat_interleave(3, dim=-3)
        target = {"cropped": [size[0]], "zoomed": [size[0] * 8 // 7]}.get(layout, size)
        return functional.center_crop(functional.resize(image, target), size)

    def of_file(path: str, deep: tuple[float, float] | None) -> Tensor:
        if deep or layout == "loaded":
            image = images.opened(path, deep or (0, 255))
        else:
            image = images.as_saved(path).convert("RGB")
        if layout == "loaded":
            image = ImageOps.fit(image, size[::-1])
        if image.mode == "F":
            return transformed(functional.pil_to_tensor(image) / 255)
        return functional.pil_to_tensor(transformed(image)) / 255

    if isinstance(split, ImageStream):
        return torch.stack([of_file(path, split.deep) for path in split.paths])
    return transformed(split.x)
