import matplotlib
import pytest
import torch

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setenv("ANALYSIS_PROGRESS", "0")
    torch.manual_seed(0)
