"""The ways in which examples can become a model's inputs, before they are normalised."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, product, takewhile
from typing import Any, Protocol

import torch
from PIL import ImageOps
from torch import Tensor

from analysis.data import Data, images
from analysis.data.images import ImageStream

Size = tuple[int, int]  # Rows and columns.

# Each value of `layout`, with what it does to an image.
IMAGE_LAYOUTS = {
    "stretched": "resized to {}",
    "cropped": "resized to cover {} and cropped",
    "zoomed": "resized to cover 8/7 of {} and cropped",
    "loaded": "of {}, as analysis.data.load reads them",
}
LAYOUTS = [*IMAGE_LAYOUTS, "categories-last"]

_USUAL_SIDES = (28, 32, 48, 64, 96, 128, 160, 224, 256)
_LARGEST_SIDE = 640


class Reader(Hashable, Protocol):
    def __call__(self, split: Any) -> Tensor: ...

    @property
    def words(self) -> str:
        """What the model gets."""

    @property
    def options(self) -> dict[str, Any]:
        """The parameters that select this reader."""


@dataclass(frozen=True)
class AsGiven:
    words: str = "the examples"

    def __call__(self, split: Any) -> Tensor:
        return split.x

    @property
    def options(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Preprocessed(AsGiven):
    """By the model's own library."""

    words: str = "the images through its own preprocessing"
    prepare: Any = None

    def __call__(self, split: Any) -> Tensor:
        from torchvision.transforms.functional import to_pil_image  # Slow to import.

        if isinstance(split, ImageStream):
            found = (images.as_saved(path, split.deep) for path in split.paths)
        elif split.x.min() < 0 or split.x.max() > 1:
            raise ValueError("The model normalises images itself. Give it pixels from 0 to 1.")
        else:
            found = (to_pil_image((255 * x).round().byte()) for x in split.x)
        return torch.stack([self.prepare(image) for image in found])


@dataclass(frozen=True)
class Columns:
    """A table that has categories. pandas and scikit-learn put theirs after the numbers."""

    layout: str
    order: tuple[int, ...]

    def __call__(self, split: Any) -> Tensor:
        return split.x[:, self.order]

    @property
    def words(self) -> str:
        return "the columns in order" if self.layout == "loaded" else "numbers before categories"

    @property
    def options(self) -> dict[str, Any]:
        return {"layout": self.layout}


@dataclass(frozen=True)
class Images:
    """As torchvision's ImageFolder and transforms give them, except in the layout "loaded"."""

    channels: int
    size: Size
    layout: str = "stretched"
    is_own_size: bool = False

    def __call__(self, split: Any) -> Tensor:
        if isinstance(split, ImageStream):
            return torch.stack([self._of_file(path, split.deep) for path in split.paths])
        return self._transformed(split.x)

    @property
    def words(self) -> str:
        colour = {1: "grey", 3: "RGB"}.get(self.channels, f"{self.channels}-channel")
        shape = "at their own size of {}" if self._is_untouched else IMAGE_LAYOUTS[self.layout]
        return f"{colour} images {shape.format('{} × {}'.format(*self.size))}"

    @property
    def options(self) -> dict[str, Any]:
        if self._is_untouched or self.size[0] != self.size[1]:
            return {"layout": self.layout} if self.layout == "loaded" else {}
        return {"image_size": self.size[0], "layout": self.layout}

    @property
    def _is_untouched(self) -> bool:
        return self.is_own_size and self.layout == "stretched"

    def _of_file(self, path: str, deep: Any) -> Tensor:
        from torchvision.transforms.functional import pil_to_tensor

        if deep or self.layout == "loaded":
            image = images.opened(path, deep or (0, 255))
        else:
            image = images.as_saved(path).convert("RGB")
        if self.layout == "loaded":
            image = ImageOps.fit(image, self.size[::-1])
        if image.mode == "F":
            return self._transformed(pil_to_tensor(image) / 255)
        return pil_to_tensor(self._transformed(image)) / 255

    def _transformed(self, image: Any) -> Any:
        from torchvision.transforms import functional as f

        if (channels := f.get_dimensions(image)[0]) == 3 and self.channels == 1:
            image = f.rgb_to_grayscale(image)
        elif channels == 1 and self.channels == 3:
            image = image.repeat_interleave(3, dim=-3)
        side = self.size[0]
        target = {"cropped": [side], "zoomed": [side * 8 // 7]}.get(self.layout, self.size)
        return f.center_crop(f.resize(image, target), self.size)


def candidates(
    data: Data, takes: Callable[[tuple[int, ...]], bool], image_size: int | str, layout: str
) -> tuple[list[Reader], list[Reader]]:
    """The likely readers whose shape the model `takes`, and those that need proof."""
    if len(data.shape) != 3:
        return _of_layout(_column_readers(data), layout) if takes(data.shape) else [], []
    own, likely, others = own_size(data), list[Images](), list[Images]()
    for channels in channel_counts(data):
        sizes = [*_sizes(lambda size: takes((channels, *size)), own, image_size)]  # noqa: B023
        for size, name in product(sizes, IMAGE_LAYOUTS):
            reader = Images(channels, size, name, size == own)
            if size[0] != size[1] and name in ("cropped", "zoomed"):
                continue
            is_likely = reader._is_untouched if own in sizes else name != "loaded"
            (likely if is_likely else others).append(reader)
    if layout != "auto" and likely:
        sizes = [reader.size for reader in likely]
        return _of_layout([r for r in likely + others if r.size in sizes], layout), []
    return [*likely], [*others]


def own_size(data: Data) -> Size | None:
    """That of the images, if they have one which a model could take."""
    if not isinstance(data.train, ImageStream):
        return data.shape[1], data.shape[2]
    sizes = {*images.sizes(data.train.paths), *images.sizes(data.test.paths)}
    columns, rows = sizes.pop()
    return None if sizes or max(rows, columns) > _LARGEST_SIDE else (rows, columns)


def channel_counts(data: Data) -> list[int]:
    own = data.shape[0]
    return [own, 4 - own] if own in (1, 3) else [own]


def _sizes(
    takes: Callable[[Size], bool], own: Size | None, image_size: int | str
) -> Iterator[Size]:
    if isinstance(image_size, int):
        yield from filter(takes, [(image_size, image_size)])
        return
    usual = [(side, side) for side in _USUAL_SIDES if takes((side, side))]
    if own and takes(own):
        yield from dict.fromkeys([own, *usual])
    elif len(usual) > 2:
        yield from usual
    else:  # A dense layer fixes the size, up to what pooling rounds away.
        squares = ((side, side) for side in range(2, _LARGEST_SIDE))
        yield from takewhile(takes, dropwhile(lambda size: not takes(size), squares))


def _column_readers(data: Data) -> list[Reader]:
    is_category = [" = " in name for name in data.columns or []]
    order = tuple(sorted(range(len(is_category)), key=is_category.__getitem__))
    if order == (plain := tuple(range(len(order)))) or len(data.shape) > 1:
        return [AsGiven()]
    return [Columns("loaded", plain), Columns("categories-last", order)]


def _of_layout(readers: list[Any], layout: str) -> list[Reader]:
    found = [r for r in readers if layout in ("auto", getattr(r, "layout", layout))]
    if not found:
        raise ValueError(f"The layout {layout} does not apply to these examples. Set it to auto.")
    return found
