"""Symmetric D × D matrices over the flattened inputs, always worked on in float64."""

import math
from collections.abc import Iterator, Sequence

import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from analysis import checks, probing
from analysis.runtime import float64_device, require_memory, to_float64, to_numpy

_STACK_BYTES = 2**26  # For a stack of models, or a batch.
_BATCH_SIZE = 1024


def correlation(a: ArrayLike, b: ArrayLike) -> float:
    """Corr(A, B) = ⟨A, B⟩ / (‖A‖ ‖B‖), uncentred. NaN if either matrix is zero."""
    a, b = square(a), square(b)
    if a.shape != b.shape:
        raise ValueError(f"The matrices must have one shape, not {[*a.shape]} and {[*b.shape]}.")
    return float(a.flatten() @ b.to(a.device).flatten() / (a.norm() * b.norm()))


def participation_ratio(g: ArrayLike, other: ArrayLike | None = None) -> float:
    """(tr G)² / ‖G‖²: the number of directions over which G is, in effect, spread.

    Sampling noise lowers it. Given an `other`, independent estimate, tr G tr G′ / ⟨G, G′⟩ does not.
    """
    g = square(g)
    other = g if other is None else square(other)
    overlap = float(g.flatten() @ other.flatten())
    return float(g.trace() * other.trace()) / overlap if overlap else math.nan


def spectrum(matrix: ArrayLike) -> xr.Dataset:
    """Falling eigenvalue(direction), and eigenvector(direction, input)."""
    values, vectors = torch.linalg.eigh(square(matrix))
    return xr.Dataset(
        {
            "eigenvalue": ("direction", to_numpy(values.flip(0))),
            "eigenvector": (("direction", "input"), to_numpy(signed(vectors.T.flip(0)))),
        },
        {"direction": range(len(values))},
    )


def top_overlap(a: Tensor, b: Tensor) -> Tensor:
    """For each k, the mean squared cosine between the two matrices' top k directions."""
    if not (a.any() and b.any()):
        return a.new_full([len(a)], math.nan)
    # float32 takes half the time, and resolves all but eigenvalues below a millionth of the top.
    u, v = (torch.linalg.eigh((m / m.trace()).float()).eigenvectors for m in (a, b))
    shared = (u.T @ v).square_().flip(0, 1).cumsum_(0).cumsum_(1).diagonal()
    return shared.double() / torch.arange(1, len(a) + 1, device=a.device)


def flip(g: ArrayLike) -> xr.DataArray:
    """The same eigenvectors, with the eigenvalues in the opposite order."""
    values, vectors = torch.linalg.eigh(square(g))
    return labelled(vectors * values.flip(0) @ vectors.T)


def square(matrix: ArrayLike) -> Tensor:
    if isinstance(matrix, xr.Dataset):
        raise TypeError("Pass the matrix and not the whole result, as in result.G.")
    tensor = to_float64(probing.as_tensor(matrix, "The matrix").detach())
    if tensor.ndim != 2 or tensor.shape[0] != tensor.shape[1]:
        raise ValueError(f"Expected one D x D matrix, not shape {tuple(tensor.shape)}. Select one.")
    return tensor


def labelled(matrix: Tensor) -> xr.DataArray:
    return xr.DataArray(to_numpy((matrix + matrix.T) / 2), dims=("row", "col"))


def signed(vectors: Tensor) -> Tensor:
    """Rows turned so that their largest entry is positive, since a solver's signs are arbitrary."""
    return vectors * vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()


def require_dense_fits(
    input_shape: Sequence[int], device: torch.device, name: str = "G", copies: float = 7
) -> None:
    """Refuse inputs too large for the `copies` of a D × D matrix that the work holds at once."""
    size = math.prod(input_shape)
    request = (
        f"A dense {name} over {size:,} inputs is {4 * size**2 / 1e9:,.0f} GB even in float32; "
        "computing it in float64"
    )
    alternative = "Use smaller inputs, or top_directions, which forms no D x D matrix."
    n_bytes = int(copies * 8 * size**2) + _STACK_BYTES
    require_memory(n_bytes, float64_device(device), request, alternative)


def zeros(count: int, size: int, device: torch.device, name: str, copies: float) -> Tensor:
    require_dense_fits([size], device, name, copies)
    return torch.zeros(count, size, size, dtype=torch.float64, device=float64_device(device))


def data_matrix(data: object) -> xr.DataArray:
    """S(row, col), the mean of x xᵀ."""
    n = 0
    for x in _rows(data):
        if n == 0:
            (total,) = zeros(1, x.shape[1], x.device, "S", copies=4.1)
        total.addmm_(x.T, x)
        n += len(x)
    return labelled(total / n)


def gsg_features(g: ArrayLike, s: ArrayLike) -> xr.Dataset:
    """GSG(row, col) and its spectrum: the data's features, as the architecture sees them."""
    g, s = square(g), square(s)
    _require_size(len(s), len(g))
    product = labelled(g @ s.to(g.device) @ g)
    return spectrum(product).assign(GSG=product)


def unseen_directions(g: ArrayLike, s: ArrayLike, *, ridge: float = 1e-6) -> xr.DataArray:
    """Orthonormal rows (direction, input), from where the data varies most and G responds least.

    The first k span the k solutions of Sv = μGv with the largest μ (Movahedi et al., Sec. 5).
    G may be singular, so eigenvalues below `ridge` times its largest are raised to that.
    """
    g, s = square(g), square(s)
    _require_size(len(s), len(g))
    values, vectors = torch.linalg.eigh(g)
    if not values[-1] > 0:
        raise ValueError("G has no positive eigenvalue, so it sees no direction. Check its sign.")
    whitening = vectors / values.clamp(min=checks.real("ridge", ridge) * values[-1]).sqrt()
    solutions = whitening @ torch.linalg.eigh(whitening.T @ s.to(g.device) @ whitening)[1]
    rows = signed(torch.linalg.qr(solutions.flip(1)).Q.T)
    return xr.DataArray(to_numpy(rows), dims=("direction", "input"))


def variance_shares(s: ArrayLike, directions: ArrayLike) -> xr.DataArray:
    """vᵀSv / tr S along `direction`, for unit vectors v in rows."""
    s, vectors = square(s), _vectors(directions)
    _require_size(len(s), vectors.shape[1])
    vectors = vectors.to(s.device)
    return xr.DataArray(to_numpy((vectors @ s * vectors).sum(1) / s.trace()), dims="direction")


def sample_scores(g: ArrayLike, data: object) -> xr.DataArray:
    """xᵀGx / ‖x‖² along `example`: how strongly the architecture responds to it. 0 for x = 0."""
    g, scores = square(g), []
    for x in _rows(data):
        _require_size(x.shape[1], len(g))
        unit = torch.nn.functional.normalize(x.to(g.device), dim=1, eps=1e-300)
        scores.append((unit @ g * unit).sum(1))
    return xr.DataArray(to_numpy(torch.cat(scores)), dims="example", name="score")


def remove_directions(x: ArrayLike, directions: ArrayLike) -> Tensor:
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


def _rows(data: object) -> Iterator[Tensor]:
    """The examples in batches, flattened and not centred."""
    for batch in probing.batches(data, _BATCH_SIZE):
        yield to_float64(probing.as_tensor(batch.inputs).detach()).flatten(1)


def _vectors(directions: ArrayLike) -> Tensor:
    vectors = to_float64(probing.as_tensor(directions, "directions").detach())
    return vectors[None] if vectors.ndim == 1 else vectors.flatten(1)


def _require_size(data_size: int, size: int) -> None:
    if data_size != size:
        raise ValueError(
            f"The examples have {data_size} entries, but G or the directions have {size}. "
            "Measure G at the shape of these examples."
        )
