from fractions import Fraction
from itertools import product
from math import prod

import numpy as np
import pytest
import xarray as xr

from analysis import features

ALPHA = [Fraction(1, 2), Fraction(1, 4), Fraction(1, 6)]
BETA = [Fraction(3, 4), Fraction(1, 2), Fraction(1, 4)]


def subsets(chances):
    for flags in product([False, True], repeat=len(chances)):
        weight = prod(p if held else 1 - p for p, held in zip(chances, flags, strict=True))
        yield {j for j, held in enumerate(flags) if held}, weight


def enumerated(alpha, beta, zeta, classes, shift):
    """Every (example, model, model), in fractions."""
    examples = [(held, (1 - shift) * p) for held, p in subsets(alpha)] + [({"unseen"}, shift)]
    accuracy, agreement, chance = 0, 0, Fraction(1, classes)
    for (example, p), (a, q), (b, r) in product(examples, subsets(beta), subsets(beta)):
        guessing_alike = a & b and not (a | b) & example
        agree = 1 if a & example and b & example else zeta(len(a & b)) if guessing_alike else chance
        accuracy += p * q * r * (1 if a & example else chance)
        agreement += p * q * r * agree
    return [accuracy, agreement]


def test_reference_values():
    exact = [Fraction(2267, 3072), Fraction(384061, 491520)]
    assert enumerated(ALPHA, BETA, lambda k: Fraction(9, 10), 2, 0) == exact
    result = features.spectrum_model(ALPHA, BETA, zeta=0.9)
    assert [result.accuracy, result.agreement] == pytest.approx([*map(float, exact)], abs=1e-14)


@pytest.mark.parametrize("seed", range(12))
def test_any_zeta_equals_enumeration_and_simulation(seed):
    draws = np.random.default_rng(seed).integers(5, size=(2, 4))
    alpha, beta = ([Fraction(int(n), 4) for n in row] for row in draws)
    arguments = {"zeta": lambda k: 1 - Fraction(1, 1 + k), "classes": 2 + seed % 3}
    arguments["shift"] = Fraction(seed % 2, 3)
    result = features.spectrum_model(alpha, beta, **arguments)
    expected = map(float, enumerated(alpha, beta, **arguments))
    assert [result.accuracy, result.agreement] == pytest.approx([*expected], abs=1e-14)
    played = features.simulate_spectrum_model(alpha, beta, **arguments, draws=20_000)
    for name in result:
        assert abs(played[name] - result[name]) <= 4 * played[f"{name}_error"] + 1e-14


@pytest.mark.parametrize("exponent", [0, 0.5, 1.5, 40])
def test_a_zipf_spectrum_is_a_clipped_power_law_with_the_given_sum(exponent):
    chances = features.zipf_spectrum(200, 7.5, exponent)
    free = np.flatnonzero(chances < 1)
    scales = chances[free] * (free + 1.0) ** exponent
    assert chances.sum() == pytest.approx(7.5)
    np.testing.assert_allclose(scales, scales[0])
    assert not free[0] or scales[0] / float(free[0]) ** exponent >= 1


def test_the_zipf_model_broadcasts():
    zeta = xr.DataArray([0.5, 0.9], {"zeta": [0.5, 0.9]})
    result = features.zipf_model(t=200, n=5, c=10, exponent=[0, 0.5, 0.75, 1], zeta=zeta)
    assert result.gap.sizes == {"zeta": 2, "exponent": 4}
    usual = result.sel(zeta=0.9)
    assert usual.accuracy.values == pytest.approx([0.611, 0.669, 0.820, 0.976], abs=6e-4)
    assert usual.gap.values == pytest.approx([0.013, 0.004, 0.007, 0.003], abs=6e-4)
    as_function = features.zipf_model(t=200, n=5, c=10, exponent=usual.exponent, zeta=lambda k: 0.9)
    np.testing.assert_allclose(as_function.gap, usual.gap, atol=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n": 30}, "n must be between 0 and t"),
        ({"t": 20.5}, "t must be a whole number"),
        ({"exponent": -1}, "exponent must be"),
        ({"zeta": lambda k: 0.1}, r"zeta\(1\) is 0.1"),
    ],
)
def test_impossible_parameters_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        features.zipf_model(**{"t": 20, "n": 5, "c": 4, "exponent": 1, "zeta": 0.9} | changes)


def test_impossible_spectra_are_named():
    with pytest.raises(ValueError, match="beta holds probabilities"):
        features.spectrum_model([0.5], [1.5], zeta=0.9)
    with pytest.raises(ValueError, match="one entry for each feature"):
        features.spectrum_model([0.5], [0.5, 0.5], zeta=0.9)
