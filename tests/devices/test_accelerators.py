"""Each instrument gives on CUDA and on MPS what it gives on the CPU."""

import numpy as np
import pytest
import torch

from tests.devices.cases import CASES, measured

AVAILABLE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("instrument", "model"), CASES)
@pytest.mark.parametrize("device", AVAILABLE)
def test_an_accelerator_agrees_with_the_cpu(device, instrument, model):
    if not AVAILABLE[device]:
        pytest.skip(f"torch finds no {device} device")
    expected, found = (measured(instrument, model, where) for where in ("cpu", device))
    # Training keeps torch's TF32 convolutions, which have ten bits.
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.01 * np.abs(expected).max())
