import numpy as np
import pytest
import torch

from analysis.notebook import shipped
from replications.geometry_bias import toy


def test_the_opening_picture_shows_a_cnn_that_is_blind_to_a_checkerboard(article):
    result = shipped("geometry_bias")
    runs = result["donut"].to_dataset().isel(repeat=0, step=-1)
    blind = runs.sel(model="cnn", plane="hidden")
    assert runs.accuracy.sel(model="cnn", plane="aligned") > 0.99
    assert blind.accuracy < 0.85
    assert runs.accuracy.sel(model="mlp").min() > 0.93
    assert article.says("hardly depends on the height")
    assert blind.probability.std("u2").mean() < 0.15 * blind.probability.std("u1").mean()

    last = result["spectrum"].eigenvector.sel(model="cnn")[-1].values.reshape(16, 16)
    checkerboard = (-1) ** np.indices((16, 16)).sum(0) / 16
    assert abs((last * checkerboard).sum()) > 0.8


def test_four_pooled_pixels_lose_the_alternating_direction(article):
    made = article.run("def tiny", "linalg.eigh")
    assert article.says("The two middle pixels count double")
    diagonal = made["G"].diag()
    assert (diagonal / diagonal[0]).tolist() == pytest.approx([1, 2, 2, 1], rel=0.1)
    assert (made["G"].diag(1) > 0).all()
    assert article.says("The more often a pattern changes sign, the less it is felt")
    changes = (made["directions"].sign().diff() != 0).sum(1)
    assert changes.tolist() == [0, 1, 2, 3]
    assert article.says("its response is zero")
    assert torch.abs(made["responses"][-1]) < 1e-5


def learned(run):
    return [j for j, accuracy in zip(toy.DIRECTIONS, run.accuracy, strict=True) if accuracy > 0.6]


def test_the_playground_learns_the_directions_that_it_feels(article):
    run = toy.train(3, "average", 2)
    assert article.says("learns the six patterns that it feels most")
    assert learned(run) == toy.DIRECTIONS[:6]
    assert article.says(f"Drag to {learned(run)[-1]}, the last one that was learned")
    kept = run.patterns[:81] @ toy.boot()
    assert kept @ kept == pytest.approx(0.9 * toy.boot() @ toy.boot(), rel=0.03)


def test_depth_loses_a_direction_and_max_pooling_evens_them_out(article):
    averaged, maximum = toy.train(3, "average", 3), toy.train(3, "max", 3)
    assert article.says("Set it to 3, and direction 80 is lost as well")
    assert learned(averaged) == [0, 3, 10, 20, 40]
    assert article.says("every direction is learned to some degree")
    assert maximum.accuracy.min() > 0.55
    assert maximum.response[-1] > 1000 * averaged.response[-1]


def test_the_spectrum(article):
    result = article.result("spectrum").mean("repeat")
    cnn, mlp = result.sel(model="cnn"), result.sel(model="mlp")
    assert article.says(
        f"over {cnn.participation_ratio:.0f} of the {cnn.direction.size} directions"
    )
    assert article.says("the MLP over all of them")
    assert mlp.participation_ratio > 254
    assert article.says("less than a ten-thousandth")
    assert cnn.eigenvalue[-1] < 1e-4 * cnn.eigenvalue[0]
    assert article.says(f"first 20 directions hold {cnn.data_share[:20].sum():.0%}")
    assert article.says(f"the MLP's first 20 hold {mlp.data_share[:20].sum():.0%}")


def test_the_donut(article):
    result = article.result("donut").isel(step=-1).mean("repeat")
    aligned, hidden, random = result.accuracy.sel(model="cnn").values
    assert article.says(
        f"gets {aligned:.0%} right in the aligned plane, {hidden:.0%} in the hidden plane and "
        f"{random:.0%} in a random one"
    )
    assert article.says(f"The {hidden:.0%} has a simple explanation")
    assert article.says("The MLP gets about 95% in all three")
    assert abs(result.accuracy.sel(model="mlp") - 0.95).max() < 0.01
    assert article.says(f"only {result.axis_ratio.sel(model='cnn', plane='hidden'):.0%} as much")


def test_the_memorisation(article):
    result = article.result("memorisation").mean("repeat")
    cnn, end = result.sel(model="cnn"), result.isel(step=-1)
    seen, flipped = end.accuracy.sel(model="cnn").values
    assert article.says(f"{seen:.0%} of the labels on data from G, and only {flipped:.0%}")
    assert article.says("The MLP memorises all of both")
    assert (end.accuracy.sel(model="mlp") == 1).all()
    assert article.says("weights move a fifth as far")
    far, near = end.distance.sel(model="cnn").values
    assert round(far / near) == 5

    by_gsg, by_s = cnn.contained.sel(covariance="G").values
    assert article.says(f"{by_gsg:.0%} of the CNN's change lies in the top quarter")
    assert article.says("S alone would have pointed to much the same place")
    assert by_s > 0.85
    verdicts = article.verdicts("memorisation")
    assert verdicts["On data from flip G the model's geometry moves less"] == "holds"
    assert article.says(f"the last claim is {[*verdicts.values()][-1]}")


def test_what_the_closing_words_take_from_the_shipped_run(article):
    result = shipped("geometry_bias")
    on_cifar = shipped("geometry_bias", "full_cifar10")
    assert on_cifar["claims"].verdict[on_cifar["claims"].experiment == "conjecture"][0] == "holds"
    accuracy = on_cifar["pruning"].accuracy.mean(["repeat", "share"])
    loss = accuracy.sel(dropped="random") - accuracy.sel(dropped="lowest")
    assert article.says(f"ends {100 * loss:.0f} points *below* dropping at random")
    ratio = result["pooling"].participation_ratio.mean("repeat")
    assert article.says("The spectrum becomes almost flat")
    assert ratio.sel(pooling="max", sigma=0.001) > 0.9 * 256
    assert article.says("0.001, which gives a steeper spectrum")
    assert ratio.sel(pooling="average", sigma=0.001) < ratio.sel(pooling="average", sigma=1)
