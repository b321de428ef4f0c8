"""Symmetric D × D matrices over the input space, always worked on in float64."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from analysis.probing import as_tensor
from analysis.runtime import float64_device, require_memory, to_float64, to_numpy

_STACK_BYTES = 2**26  # For a stack of models, or a batch.


def correlation(a: Any, b: Any) -> float:
    """Corr(A, B) = ⟨A, B⟩ / (‖A‖ ‖B‖), uncentred. NaN if either matrix is zero."""
    a, b = square(a), square(b)
    if a.shape != b.shape:
        raise ValueError(f"The matrices must have one shape, not {[*a.shape]} and {[*b.shape]}.")
    return float(a.flatten() @ b.to(a.device).flatten() / (a.norm() * b.norm()))


def participation_ratio(g: Any, other: Any = None) -> float:
    """(tr G)² / ‖G‖²: the number of directions over which G is, in effect, spread.

    Sampling noise lowers it. Given an `other`, independent estimate, tr G tr G′ / ⟨G, G′⟩ does not.
    """
    g = square(g)
    other = g if other is None else square(other)
    overlap = float(g.flatten() @ other.flatten())
    return float(g.trace() * other.trace()) / overlap if overlap else math.nan


def spectrum(matrix: Any) -> xr.Dataset:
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


def flip(g: Any) -> xr.DataArray:
    """The same eigenvectors, with the eigenvalues in the opposite order."""
    values, vectors = torch.linalg.eigh(square(g))
    return labelled(vectors * values.flip(0) @ vectors.T)


def square(matrix: Any) -> Tensor:
    if isinstance(matrix, xr.Dataset):
        raise TypeError("Pass the matrix and not the whole result, as in result.G.")
    tensor = to_float64(as_tensor(matrix, "The matrix").detach())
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
    require_memory(
        int(copies * 8 * size**2) + _STACK_BYTES, float64_device(device), request, alternative
    )


def zeros(count: int, size: int, device: torch.device, name: str, copies: float) -> Tensor:
    require_dense_fits([size], device, name, copies)
    return torch.zeros(count, size, size, dtype=torch.float64, device=float64_device(device))
