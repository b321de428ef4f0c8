import numpy as np
import pytest

from analysis import gradients
from analysis.notebook import shipped
from replications.gradient_directions import toy
from replications.gradient_directions.judging import last, late, late_ratio


def typical(values):
    return late(values).median("repeat").values


def in_playground(angle, length=1, share=0.5):
    return gradients.from_vectors(toy.TRAINING_GRADIENT, toy.turned(angle, length), share)


@pytest.fixture(scope="module")
def evidence():
    return {name: node.to_dataset() for name, node in shipped("gradient_directions").items()}


def test_the_opening_describes_the_shipped_run(article, evidence):
    result = evidence["bias"]
    end = last(result).mean("repeat")
    assert article.says(f"right on {end.train_accuracy:.0%} of new images")
    assert article.says(f"on {end.test_accuracy:.0%} of the unseen ones")
    times = typical(result.uddr_all) / typical(result.uddr_train)
    assert article.says(f"about {times:.0f} times as much test loss")
    assert article.says(f"only {gradients.seen_pairs('diagonal', 5).sum()} of their 25")
    assert article.says(f"shows {gradients.seen_pairs('tile', 5).sum()} of the 25")


def test_the_playground_does_what_the_text_says():
    angles = np.arange(5, 181, 5)
    for length in (0.25, 1, 20):
        found = in_playground(angles, length)
        assert (found["uddr_all"] >= found["uddr_train"] - 1e-12).all()
        assert ((found["uddr_train"] < -1e-12) == (angles > 90)).all()
    acute = angles[angles < 90]
    assert (in_playground(acute, 2)["gap"] > in_playground(acute, 1)["gap"]).all()
    assert in_playground(90)["gap"] == pytest.approx(1)  # As in the example by hand.
    opposed = in_playground(180, 0.5)
    assert opposed["gap"] == 0 and opposed["uddr_train"] < 0


def test_the_playground_is_told_where_the_shipped_network_ends(article, evidence):
    aa, ab, bb = evidence["bias"].products.sum("layer").transpose("product", ...)
    angle = typical(np.degrees(np.arccos(ab / np.sqrt(aa * bb))))
    length, share = typical(np.sqrt(bb / aa)), evidence["bias"].test_share
    assert article.says(f"angle {angle:.0f}, length {length:.0f} and share {share}")
    early_a, early_b = (np.sqrt(v.sel(step=20).median()) for v in (aa, bb))
    assert typical(np.sqrt(aa)) < early_a / 2 and typical(np.sqrt(bb)) > 0.8 * early_b


def test_the_readers_model_has_ten_times_its_floor_in_every_layer(article):
    found = article.run("class Net", "Net()")["measured"]
    assert found.gap > 10 * found.floor and (found.layer_gap > 10 * found.layer_floor).all()


def test_bias(article):
    result = article.result("bias")
    gap, floor = typical(result.gap), typical(result.floor)
    assert article.says(f"the late gap is {gap:.0f} and its floor is {floor:.1f}")
    from_40 = result.sel(step=slice(40, None)).mean("repeat")
    assert (from_40.train_loss < 0.15).all() and (from_40.test_loss > 1).all()
    angle = np.degrees(result.angle)
    start = angle.sel(step=0).median()
    assert article.says(f"from {start:.0f} degrees at the start to about {typical(angle):.0f} ")
    assert (last(result.layer_gap / result.layer_floor) > 10).all()
    assert {*article.verdicts("bias").values()} == {"holds"}


def test_decomposed(article):
    result = article.result("decomposed")
    assert article.says(f"gets {last(result.test_accuracy).mean():.0%} of the unseen combinations")
    assert article.says(f"the ordinary network got {result.ordinary_accuracy.mean():.0%}")
    assert result.gap.max() < 1e-8 < result.floor.min()


def test_leak(article):
    result = article.result("leak")
    leaking = result.sel(leak=[0.03, 0.2, 1])
    assert article.says("late gaps of {:.2f}, {:.1f} and {:.1f}".format(*typical(leaking.gap)))
    unseen = last(leaking.test_accuracy).mean("repeat").values
    assert article.says("falls from {:.0%} to {:.0%} and then {:.0%}".format(*unseen))
    assert (last(result.train_accuracy).mean("repeat") > 0.95).all()


def test_convex(article):
    assert {*article.verdicts("convex").values()} == {"holds"}
    assert (article.result("convex").gap.sel(path="free direction").diff("step") > 0).all()


def test_the_ending_describes_the_shipped_run(article, evidence):
    claims = evidence["claims"]
    assert evidence["architectures"].architecture.size == 6
    assert (claims.verdict[claims.experiment.isin(["architectures", "growth"])] == "holds").all()
    assert (claims.verdict[claims.experiment == "remedies"] != "holds").all()

    tile = evidence["tile"]
    assert article.says(f"gets {last(tile.test_accuracy).mean('repeat').min():.0%} or more")
    for times in np.exp(np.log(late_ratio(tile)).mean("repeat")).values:
        assert article.says(f"a gap {times:.0f} times its floor")
    for rule in ("minibatches of 8", "momentum"):
        assert (evidence["variants"].gap.sel(rule=rule) < 0).any()
