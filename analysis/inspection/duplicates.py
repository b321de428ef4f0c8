"""Test examples that repeat a training example. The method is ours."""

import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import normalize

from analysis.inspection import gallery
from analysis.inspection.scanning import Scan, scan
from analysis.inspection.subject import Subject
from analysis.neighbours import nearest

_NEIGHBOURS = 8
_NEAR = 0.3  # A copy is within this share of the distance to the last of the neighbours.
_FREQUENCIES = 12


def duplicates(subject: Subject) -> xr.Dataset:
    """For each test example, its nearest training example as `twin`, and whether it `is_copy`.

    `nearness` is their distance, over that to the eighth nearest. `score_without` leaves out the
    copies.
    """
    if not subject.has_train:
        raise ValueError("It needs the training examples. Give `train`, or data with two splits.")
    train, test = scan(subject, "train"), scan(subject, "test")
    if len(train.examples) < 2 * _NEIGHBOURS:
        raise ValueError(f"It needs at least {2 * _NEIGHBOURS} training examples.")
    views = zip(_views(subject, test, train), _views(subject, train, train), strict=True)
    found = [_compared(subject, queries, known) for queries, known in views]
    nearness, twins, is_copy = (torch.stack(parts) for parts in zip(*found, strict=True))
    nearness, best = nearness.min(0)
    twins, is_copy = twins.gather(0, best[None])[0], is_copy.any(0)

    origins = train.origins.iloc[twins.tolist()]
    table = test.table(
        is_copy=is_copy, nearness=nearness, twin=origins.index, twin_source=origins.to_numpy(str)
    )
    for name, rows in [("score_without", ~is_copy), ("score_of_copies", is_copy)]:
        scored = test.outputs[rows], test.examples.y[rows]
        table[name] = subject.score(*scored) if rows.sum() > 1 else torch.nan
    rows = gallery.highest(-nearness, gallery.PAGE)
    if (n_copies := int(is_copy.sum())) > gallery.PAGE:  # The nearest alone would flatter us.
        rows = gallery.highest(-nearness, n_copies, is_copy)[:: n_copies // gallery.PAGE]
        rows = rows[: gallery.PAGE].flip(0)
    shelves = [
        gallery.shelf(subject, test, rows, "in the test set"),
        gallery.shelf(subject, train, twins[rows], "nearest in training"),
    ]
    about = {"n_train": len(train.examples), "score_name": subject.score_name}
    return table.sortby("example").merge(gallery.joined(shelves)).assign_attrs(about)


def _views(subject: Subject, own: Scan, train: Scan) -> list[Tensor]:
    """Images are compared whatever their brightness, and also by their spectra.

    A spectrum stays much the same when the image is moved a little, or mirrored.
    """
    rows = own.numbers(subject)
    if subject.is_table:
        spread = train.inputs.float().std(0)
        return [rows / spread.where(spread > 0, 1)]
    if not subject.is_of_images:
        return [rows]
    spectra = torch.cat([_spectra(images) for images in own.inputs.split(1024)])
    return [normalize(rows - rows.mean(1, keepdim=True)), spectra]


def _spectra(images: Tensor) -> Tensor:
    sizes = torch.fft.rfft2(images).abs()
    sizes = (sizes + sizes.flip(1).roll(1, 1))[:, :_FREQUENCIES, :_FREQUENCIES]
    rows, columns = (torch.arange(n, device="cpu").float() for n in sizes.shape[1:])
    # Weighted by frequency, since the lowest are large and tell few images apart.
    return normalize((sizes * rows[:, None].hypot(columns)).flatten(1))


def _compared(subject: Subject, queries: Tensor, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    distances, places = nearest(queries, known, _NEIGHBOURS)
    first, second = (distances[:, :2] / distances[:, -1:]).nan_to_num(0).T
    if not subject.is_table:
        return first, places[:, 0], first < _NEAR
    # Rows of few columns come near each other by chance. The second neighbours tell how near:
    # this limit lets about three in a thousand pass, in any number of dimensions.
    is_copy = first < min(_NEAR, second.quantile(0.01).item() ** 2)
    some = known[:2000].unique(dim=0)
    if (some.sort(0).values.diff(dim=0) > 0).sum(0).max() > len(some) / 2:
        is_copy |= first == 0  # With a column this fine, no two rows are equal by chance.
    return first, places[:, 0], is_copy
