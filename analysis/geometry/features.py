"""What an architecture's G makes of a dataset. Examples are flattened, and not centred."""

from collections.abc import Iterator
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from analysis import checks, probing
from analysis.geometry import matrices
from analysis.runtime import to_float64, to_numpy

_BATCH_SIZE = 1024


def data_matrix(data: Any) -> xr.DataArray:
    """S(row, col), the mean of x xᵀ."""
    total, n = None, 0
    for x in _rows(data):
        total = (
            matrices.zeros(1, x.shape[1], x.device, "S", copies=4.1)[0] if total is None else total
        )
        total.addmm_(x.T, x)
        n += len(x)
    assert total is not None  # Empty data has raised.
    return matrices.labelled(total / n)


def gsg_features(g: Any, s: Any) -> xr.Dataset:
    """GSG(row, col) and its spectrum: the data's features, as the architecture sees them."""
    g, s = matrices.square(g), matrices.square(s)
    _require_size(len(s), len(g))
    product = matrices.labelled(g @ s.to(g.device) @ g)
    return matrices.spectrum(product).assign(GSG=product)


def unseen_directions(g: Any, s: Any, *, ridge: float = 1e-6) -> xr.DataArray:
    """Orthonormal rows (direction, input), from where the data varies most and G responds least.

    The first k span the k solutions of Sv = μGv with the largest μ (Movahedi et al., Sec. 5).
    G may be singular, so eigenvalues below `ridge` times its largest are raised to that.
    """
    g, s = matrices.square(g), matrices.square(s)
    _require_size(len(s), len(g))
    values, vectors = torch.linalg.eigh(g)
    if not values[-1] > 0:
        raise ValueError("G has no positive eigenvalue, so it sees no direction. Check its sign.")
    whitening = vectors / values.clamp(min=checks.real("ridge", ridge) * values[-1]).sqrt()
    solutions = whitening @ torch.linalg.eigh(whitening.T @ s.to(g.device) @ whitening)[1]
    rows = matrices.signed(torch.linalg.qr(solutions.flip(1)).Q.T)
    return xr.DataArray(to_numpy(rows), dims=("direction", "input"))


def variance_shares(s: Any, directions: Any) -> xr.DataArray:
    """vᵀSv / tr S along `direction`, for unit vectors v in rows."""
    s, vectors = matrices.square(s), _vectors(directions)
    _require_size(len(s), vectors.shape[1])
    vectors = vectors.to(s.device)
    return xr.DataArray(to_numpy((vectors @ s * vectors).sum(1) / s.trace()), dims="direction")


def sample_scores(g: Any, data: Any) -> xr.DataArray:
    """xᵀGx / ‖x‖² along `example`: how strongly the architecture responds to it. 0 for x = 0."""
    g, scores = matrices.square(g), []
    for x in _rows(data):
        _require_size(x.shape[1], len(g))
        unit = torch.nn.functional.normalize(x.to(g.device), dim=1, eps=1e-300)
        scores.append((unit @ g * unit).sum(1))
    return xr.DataArray(to_numpy(torch.cat(scores)), dims="example", name="score")


def remove_directions(x: Any, directions: Any) -> Tensor:
    """The examples with the span of some independent directions, given in rows, projected out."""
    x, vectors = probing.as_tensor(x, "x"), _vectors(directions)
    _require_size(x[0].numel(), vectors.shape[1])
    basis, triangle = torch.linalg.qr(vectors.T)
    lengths = triangle.diagonal().abs()
    if len(lengths) < len(vectors) or (lengths <= 1e-6 * vectors.norm(dim=1)).any():
        raise ValueError("The directions must be linearly independent. Leave out the repeats.")
    flat = x.flatten(1).to(torch.promote_types(x.dtype, torch.float32))
    basis = basis.to(flat.dtype).to(flat.device)
    return (flat - flat @ basis @ basis.T).reshape(x.shape)


def _rows(data: Any) -> Iterator[Tensor]:
    for batch in probing.batches(data, _BATCH_SIZE):
        yield to_float64(probing.as_tensor(batch.inputs).detach()).flatten(1)


def _vectors(directions: Any) -> Tensor:
    vectors = to_float64(probing.as_tensor(directions, "directions").detach())
    return vectors[None] if vectors.ndim == 1 else vectors.flatten(1)


def _require_size(data_size: int, size: int) -> None:
    if data_size != size:
        raise ValueError(
            f"The examples have {data_size} entries, but G or the directions have {size}. "
            "Measure G at the shape of these examples."
        )
