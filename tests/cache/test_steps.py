"""Work is kept under its code and what it read, and under nothing else."""

import warnings

import numpy as np
import pytest
import torch
import xarray as xr

from analysis.cache.steps import Reader, Shared, kept
from analysis.cache.store import Store


@pytest.fixture
def at(tmp_path):
    store = Store(tmp_path / "store")
    return lambda **values: Reader({"a": 1, "b": 2, "c": 3, "device": "cpu"} | values, store)


@Shared
def inner(p):
    return object(), p.b if p.a else p.c


@Shared
def outer(p):
    return object(), inner(p), inner(p.but(b=7))


def test_a_step_depends_on_exactly_what_it_and_its_steps_read(at):
    first = outer(p := at())
    assert p.record.reads == {"a": 1, "b": 2}
    assert outer(at(c=9)) is first and outer(at(b=9)) is not first and outer(at()) is first
    assert outer(at(b=7))[1] is first[2]
    assert outer(at(a=0, b=5)) is outer(at(a=0)) is not outer(at(a=0, c=9))


def test_a_changed_value_is_not_read_and_a_caught_failure_is(at):
    inner((p := at()).but(b=7))
    assert p.record.reads == {"a": 1}
    with pytest.raises(ZeroDivisionError):
        Shared(lambda p: 1 / (p.c - 3))(p)
    assert p.record.reads == {"a": 1, "c": 3}


def test_p_cannot_be_changed_or_outlive_its_step(at):
    p = at(a=[1])
    p.a.append(2)
    assert p.a == [1]
    with pytest.raises(AttributeError, match="frozen"):
        p.a = 2
    with pytest.raises(RuntimeError, match="out of date"):
        Shared(lambda p: lambda: p.b)(p)()
    with pytest.raises(ValueError, match="captured"):
        Shared(lambda _: p.b)(p)


def test_a_step_draws_the_same_whoever_asks_and_leaves_their_draws_alone(at):
    draw, state = Shared(lambda p, seed: (p.a, torch.rand(()))[1]), torch.get_rng_state()
    first = draw(at(), 4)
    assert torch.get_rng_state().equal(state)
    torch.rand(9)
    assert first == draw(at(a=5), 4) != draw(at(), 5)


def test_warnings_stay_with_the_work_and_name_their_parameter(at):
    @Shared
    def noisy(p):
        for figure in (0.1, 0.2):
            warnings.warn(f"Noise of {figure}. Raise n_models.", stacklevel=1)

    for p in (at(), at()):
        with p.naming(n_models="delta_models"):
            noisy(p)
        assert [*p.record.notes.values()] == [
            "Noise of 0.1. Raise n_models. Here n_models is delta_models."
        ]


RESULT = xr.Dataset(
    {"x": (("arm", "n"), np.ones((2, 3), "float16"), {"unit": "m"}), "flag": True},
    {"arm": np.array(["Δ", "longer"], object), "seed": ("n", [1, 2, 3])},
    {"shape": [1, 2], "radius": np.float64(0.5), "none": None},
)


def test_a_result_comes_back_from_disk_unless_damaged_or_fresh(at):
    folder, calls = at().store.folder, []

    def run(**options):
        p = Reader({"a": 1}, Store(folder, **options))
        return kept(p, "code", "", lambda p: calls.append(p.a) or RESULT)

    run()
    xr.testing.assert_identical(run(), RESULT)
    assert len(calls) == 1
    run(fresh=True)
    (file := next(folder.glob("*/*.npz"))).write_bytes(file.read_bytes()[:200])
    run()
    assert len(calls) == 3


def test_the_store_keeps_to_its_limit_and_gives_up_checkpoints_first(at, monkeypatch):
    p = at()
    for number in range(3):
        kept(
            p,
            "code",
            str(number),
            lambda p: xr.Dataset({"x": ("n", np.random.default_rng(0).random(10_000))}),
        )
    (checkpoint := p.store.folder / "code" / "latest.pt").write_bytes(bytes(1000))
    monkeypatch.setenv("ANALYSIS_STORE_GB", "2e-4")
    p.store.prune()
    assert len([*p.store.folder.glob("*/*.npz")]) == 2 and not checkpoint.exists()


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr("analysis.cache.store.free_memory", lambda device: 4 * 20 * 4000)
    p, step = Reader({"device": "cpu"}, Store()), Shared(lambda p, n: [{"x": torch.zeros(1000)}])
    made = [step(p, n) for n in range(30)]
    assert step(p, 10) is made[10] and step(p, 9) is not made[9]


def on_card(index):
    class OnCard(torch.Tensor):
        device, is_cuda = torch.device("cuda", index), True

    return torch.zeros(1000).as_subclass(OnCard)


def test_each_card_has_a_limit_of_its_own_and_costs_the_host_nothing(monkeypatch):
    room = {"cpu": 10**9, "cuda:0": 3 * 4000, "cuda:1": 0}
    monkeypatch.setattr("analysis.cache.store.free_memory", lambda device: 4 * room[str(device)])
    p = Reader({"device": "cpu"}, Store())
    step = Shared(lambda p, card, n: torch.zeros(1000) if card is None else on_card(card))
    on_host, too_large = step(p, None, 0), step(p, 1, 0)
    made = [step(p, 0, n) for n in range(5)]
    assert step(p, None, 0) is on_host and step(p, 1, 0) is too_large
    assert step(p, 0, 2) is made[2] and step(p, 0, 1) is not made[1]


def test_the_gradients_left_in_a_network_count(monkeypatch):
    @Shared
    def trained(p, n):
        (model := torch.nn.Linear(1000, 1, bias=False))(torch.ones(1000)).backward()
        return model

    monkeypatch.setattr("analysis.cache.store.free_memory", lambda device: 4 * 20 * 8000)
    p = Reader({"device": "cpu"}, Store())
    made = [trained(p, n) for n in range(30)]
    assert trained(p, 10) is made[10] and trained(p, 9) is not made[9]


def test_work_in_another_default_precision_is_not_reused(at):
    step = Shared(lambda p: torch.ones(1))
    step(at())
    torch.set_default_dtype(torch.float64)
    try:
        assert step(at()).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
