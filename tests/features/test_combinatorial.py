import random
from fractions import Fraction
from itertools import combinations, product

import numpy as np
import pytest
import xarray as xr

from analysis.features import feature_model, simulate_feature_model

NAMES = ("p_d", "t_d", "t_r", "n_d", "n_r", "c_d", "c_r")
USUAL = {"p_d": 0.7, "t_d": 20, "t_r": 180, "n_d": 5, "n_r": 10, "zeta": 0.9}


def enumerated(p_d, t_d, t_r, n_d, n_r, c_d, c_r, classes, zeta):
    """Every (example, model, model) of one class, in fractions."""
    dominant, rare, chance = range(t_d), range(t_d, t_d + t_r), Fraction(1, classes)
    models = [{*d, *r} for d in combinations(dominant, c_d) for r in combinations(rare, c_r)]
    accuracy = agreement = 0
    for share, pool, n in [(p_d, dominant, n_d), (1 - p_d, rare, n_r)]:
        cases = list(product(map(set, combinations(pool, n)), models, models))
        for example, a, b in cases:
            if a & example and b & example:
                agree = 1
            else:
                agree = zeta(len(a & b)) if a & b and not (a | b) & example else chance
            accuracy += share / len(cases) * (1 if a & example else chance)
            agreement += share / len(cases) * agree
    return [float(accuracy), float(agreement)]


@pytest.mark.parametrize(
    ("values", "classes", "zeta", "expected"),
    [
        ((0.5, 2, 3, 1, 1, 1, 1), 2, 0.9, [17 / 24, 509 / 720]),
        ((0.7, 4, 5, 2, 2, 1, 2), 2, 0.9, [39 / 50, 7313 / 10000]),
        ((0.7, 4, 5, 2, 2, 1, 2), 3, 0.9, [53 / 75, 77711 / 120000]),
        ((0.7, 4, 5, 2, 2, 2, 1), 2, lambda k: 1 / 2 + k / 6, [511 / 600, 21551 / 27000]),
        ((0.5, 3, 4, 2, 1, 2, 1), 2, 0.9, [13 / 16, 281 / 320]),
        ((0.7, 20, 180, 5, 10, 7, 3), 2, 0.9, [0.8447080554, 0.8832049038]),
        ((0.7, 20, 180, 5, 10, 7, 3), 10, 0.9, [0.7204744997, 0.8067961348]),
    ],
)
def test_reference_values(values, classes, zeta, expected):
    result = feature_model(**dict(zip(NAMES, values, strict=True)), classes=classes, zeta=zeta)
    assert [result.accuracy, result.agreement] == pytest.approx(expected, abs=1e-10)


def test_the_agreement_at_the_defaults_splits_into_both_hit_and_both_miss():
    low, high = feature_model(**USUAL | {"zeta": [0.5, 1]}, capacity=20).agreement.values
    assert [2 * low - 1, 2 * (high - low)] == pytest.approx([0.5961367279, 0.2128413496], abs=1e-10)
    assert abs(feature_model(**USUAL | {"zeta": 0.71913}, capacity=20).gap) < 2e-6


def test_more_classes_and_a_changed_test_mixture():
    by_classes = feature_model(**USUAL, c_d=7, c_r=3, classes=[2, 3, 10])
    by_mixture = feature_model(**USUAL | {"p_d": [0.3, 0.7, 0.9]}, c_d=7, c_r=3)
    assert by_classes.gap.values == pytest.approx([0.038, 0.058, 0.086], abs=6e-4)
    assert by_mixture.gap.values == pytest.approx([0.137, 0.038, -0.011], abs=6e-4)


@pytest.mark.parametrize(
    "changes", [{}, {"classes": 10}, {"shift": 0.25}, {"zeta": lambda k: min(1, 0.4 + k / 5)}]
)
def test_the_simulator_lands_within_four_standard_errors(changes):
    arguments = USUAL | {"c_d": 7, "c_r": 3} | changes
    exact, played = feature_model(**arguments), simulate_feature_model(**arguments, draws=40_000)
    for name in exact:
        assert abs(played[name] - exact[name]) < 4 * played[f"{name}_error"] < 0.01


def test_the_simulators_standard_error_is_the_spread_between_seeds():
    runs = [simulate_feature_model(**USUAL, capacity=20, draws=100, seed=i) for i in range(150)]
    runs = xr.concat(runs, "seed")
    assert runs.gap.std() / runs.gap_error.mean() == pytest.approx(1, abs=0.2)
    with pytest.raises(ValueError, match="single values"):
        simulate_feature_model(**USUAL, capacity=[10, 20])
    with pytest.raises(TypeError, match="tr"):
        simulate_feature_model(**USUAL, capacity=20, tr=5)


def test_capacity_and_shift():
    result = feature_model(**USUAL, capacity=20, shift=0.25)
    assert [result.accuracy, result.agreement] == pytest.approx(
        [0.7585310415, 0.8852995023], abs=1e-10
    )
    halves_up = USUAL | {"p_d": 0.35}
    assert feature_model(**halves_up, capacity=20).equals(feature_model(**halves_up, c_d=4, c_r=6))


@pytest.mark.parametrize("seed", range(150))
def test_the_closed_form_equals_exhaustive_enumeration(seed):
    draw = random.Random(seed).randint
    t_d, t_r, classes = draw(1, 4), draw(1, 4), draw(2, 4)
    values = (
        Fraction(draw(0, 5), 5),
        t_d,
        t_r,
        draw(0, t_d),
        draw(0, t_r),
        draw(0, t_d),
        draw(0, t_r),
    )
    zeta = (lambda k: 1 - Fraction(1, 2 + k)) if seed % 2 else lambda k: Fraction(4, 5)
    arguments = dict(zip(NAMES, map(float, values), strict=True))
    result = feature_model(**arguments, classes=classes, zeta=zeta if seed % 2 else 0.8)
    assert [result.accuracy, result.agreement] == pytest.approx(enumerated(*values, classes, zeta))


@pytest.mark.parametrize("zeta", [0.9, lambda k: min(1, 0.5 + k / 10)])
def test_grids_broadcast_to_the_pointwise_values(zeta):
    t_r = xr.DataArray([30, 180, 5000], {"t_r": [30, 180, 5000]})
    grid = feature_model(**USUAL | {"t_r": t_r, "zeta": zeta}, capacity=[10, 30])
    assert grid.gap.sizes == {"t_r": 3, "capacity": 2}
    for size, capacity in product(t_r.values, [10, 30]):
        point = feature_model(**USUAL | {"t_r": size, "zeta": zeta}, capacity=capacity)
        assert grid.gap.sel(t_r=size, capacity=capacity) == pytest.approx(point.gap.item())


def test_plain_arrays_broadcast_as_in_numpy():
    t_d = np.array([10, 20, 30])
    coupled = feature_model(**USUAL | {"t_d": t_d, "t_r": 9 * t_d}, capacity=20)
    assert coupled.accuracy.shape == (3,)
    assert coupled.accuracy[1] == pytest.approx(0.8447080554)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capacity": 60}, "c_d must be at most t_d .lower capacity"),
        ({"capacity": 21}, "multiple of classes"),
        ({"capacity": 20, "c_d": 7}, "either capacity"),
        ({"c_d": 7}, "either capacity"),
        ({"capacity": 20, "n_r": 181}, "n_r must be at most t_r"),
        ({"capacity": 20, "t_d": 20.5}, "t_d must be a whole number"),
        ({"capacity": 20, "p_d": 1.2}, "p_d must be between"),
        ({"capacity": 20, "zeta": 0.3}, "zeta must be between"),
        ({"capacity": 20, "zeta": lambda k: k}, r"zeta\(2\) is 2"),
    ],
)
def test_impossible_parameters_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        feature_model(**USUAL | arguments)
