import warnings

from analysis import checks
from analysis.cache.steps import Reader, Shared
from analysis.cache.store import Store


@Shared
def run(p):
    if p.lr > 1:
        warnings.warn("Training diverged.", checks.DivergedWarning, 1)


def test_an_excused_divergence_is_a_note_there_and_still_a_doubt_elsewhere():
    p = Reader({"lr": 0.5, "device": "cpu"}, Store())
    run(p)
    assert not p.excuse("Too fast.")
    assert not p.record.notes

    run(p.but(lr=5))
    assert p.excuse("Too fast.")
    assert ([*p.record.notes], p.record.doubts) == (["Too fast."], {})

    run(other := p.anew().but(lr=5))
    assert other.record.doubts
