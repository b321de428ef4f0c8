"""The three phases of a curve of complexity against training steps."""

import numpy as np
import xarray as xr


def phases(curve: xr.DataArray, dim: str = "step") -> xr.Dataset:
    """The values at the `start`, `trough`, `peak` and `end`, with `trough_step` and `peak_step`.

    The trough and peak are the ends of the largest rise from an earlier step to a later one. Also
    gives the sizes `first_descent`, `ascent` and `second_descent`. Noise alone makes all three
    positive, so compare them between runs; to test that a phase exists, fix its steps beforehand.
    A curve that never rises has its trough and peak at the start, and one with NaN gives NaN.
    """
    if not isinstance(curve, xr.DataArray) or dim not in curve.dims:
        raise ValueError(f"phases takes a DataArray along {dim!r}. Select a variable, or set dim.")
    curve = curve.assign_coords({dim: curve[dim]}).sortby(dim).astype(float)
    known = curve.notnull().all(dim)
    filled = curve.where(known, 0)
    lowest_so_far = filled.copy(data=np.minimum.accumulate(filled.values, filled.get_axis_num(dim)))
    peak_step = (filled - lowest_so_far).idxmax(dim)
    trough_step = filled.where(filled[dim] <= peak_step).idxmin(dim)
    start, trough, peak, end = (
        filled.sel({dim: step}).drop_vars(dim)
        for step in (curve[dim][0], trough_step, peak_step, curve[dim][-1])
    )
    values = {"start": start, "trough": trough, "peak": peak, "end": end}
    steps = {"trough_step": trough_step, "peak_step": peak_step}
    sizes = {"first_descent": start - trough, "ascent": peak - trough, "second_descent": peak - end}
    return xr.Dataset(values | steps | sizes).where(known)
