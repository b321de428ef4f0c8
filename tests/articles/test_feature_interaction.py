import numpy as np
import xarray as xr

from analysis.notebook import shipped
from replications.feature_interaction import pictures, toy
from replications.feature_interaction.theory import USUAL

AT_FIRST = {name: first for name, (_, first) in toy.SLIDERS.items()}


def in_playground(**moved):
    return toy.expectations(**AT_FIRST | moved)


def test_noise_owes_its_correlation_to_merging(article):
    result = article.result("interaction").mean("repeat")
    assert result.frequency_correlation.idxmax() == "noise"
    trained, noise = result.rate_correlation.sel(source=["trained", "noise"]).values
    assert article.says(f"trained networks have ρ = {trained:.2f}") and abs(noise) < 0.05


def test_the_opening_describes_the_shipped_run(article):
    different, same, altered = (
        agreement - accuracy for accuracy, agreement in pictures.shipped_ensembles().values()
    )
    assert np.mean(abs(different) < 0.05) > 0.9 and same.min() > 0.05 and altered.max() > 0.3
    owners = shipped("feature_interaction")["interaction"].n_models
    assert article.says(f"the {(owners == 1).sum():d} features that only one member has")
    assert owners.max() == 20 and 5 <= (owners >= 18).sum() <= 15


def test_the_playground_begins_at_the_papers_sizes(article):
    on_rare, on_all, on_dominant = in_playground().gap.values
    assert article.says(f"share of {USUAL['p_d']} the gap is {on_all:+.3f}") and on_all < 0.05
    assert article.says(
        f"{100 * on_rare:.0f} points too high on rare examples and "
        f"{-100 * on_dominant:.0f} points too low"
    )
    usual = article.result("closed_form").gap.sel(change="alone", t_r=USUAL["t_r"])
    assert np.isclose(on_all, usual)


def test_the_playground_moves_as_the_article_says():
    assert in_playground(dominant_share=0.3).gap.sel(examples="all") > 0.05
    before, after = (in_playground(rare_features=n).sel(examples="all") for n in (180, 1000))
    assert after.accuracy < before.accuracy and after.agreement > before.agreement
    assert after.gap > 0.05
    everywhere = {
        name: xr.DataArray([*toy.SLIDERS[name][0]], dims=name)
        for name in ("rare_features", "dominant_learned", "rare_learned")
    }
    assert in_playground(guess_alike=0.5, **everywhere).gap.max() < 1e-12


def test_agreement(article):
    result = article.result("agreement").mean("repeat")
    for accuracy in result.accuracy.values:
        assert article.says(f"all three kinds reach an accuracy of {accuracy:.0%}")
    disjoint, pooled, shared = 100 * result.gap.values
    assert article.says(f"is {disjoint:.1f} points with disjoint sets and {pooled:.1f} with pooled")
    assert article.says(f"With a shared set it is {shared:.1f} points")
    assert {*article.verdicts("agreement").values()} == {"holds"}


def test_the_long_tail(article):
    result = article.result("interaction")
    trained, untrained, noise = result.top_tenth_share.mean("repeat").values
    rho, untrained_rho, _ = result.frequency_correlation.mean("repeat").values
    assert article.says(f"makes up {trained:.0%} of all occurrences, against {noise:.0%} for noise")
    assert article.says(f"in more models (ρ = {rho:.2f})")
    assert article.says(f"Untrained networks give {untrained:.0%} and ρ = {untrained_rho:.2f}")


def test_unusual_examples(article):
    rho = article.result("examples").distance_correlation.mean()
    assert article.says(f"the more features it holds (ρ = {rho:.2f})")


def test_confidence(article):
    result = article.result("confidence").sel(source="trained").mean("repeat")
    sure, unsure = result.rare_density.values
    assert article.says(f"{sure:.0%} of the occurrences in pictures that all members get right")
    assert article.says(f"and {unsure:.0%} in the others")
    assert article.says(f"weaker still (ρ = −{-result.count_correlation:.2f})")
    assert abs(result.count_correlation) < abs(result.rare_correlation)
    assert {*article.verdicts("confidence").values()} == {"holds"}


def test_the_closed_form(article):
    result = article.result("closed_form")
    alone, coupled = 100 * abs(result.gap).max("t_r").values
    assert article.says(f"alone opens the gap to {alone:.1f} points")
    assert article.says(f"keeps it within {coupled:.1f}.")
    gap = abs(result.gap_by_n_r.sel(change="coupled"))
    assert article.says(f"the gap reaches {100 * gap.max():.1f} points")
    assert ((gap > 0.05) == (gap.n_r < 10)).all()
    assert [*article.verdicts("closed_form").values()].count("fails") == 1


def test_the_limits_describe_the_shipped_run(article):
    result = shipped("feature_interaction")
    moved = result["shift"].to_dataset().sel(inputs="rolled by 2").mean("repeat")
    assert article.says(
        f"accuracy to {moved.accuracy:.0%}, while the members still agree on {moved.agreement:.0%}"
    )
    counts = result["thresholds"].n_clusters.sel(k=50, data_percentile=90).mean("repeat")
    theirs, ours = counts.sel(corr_percentile=[90, 99]).values
    assert article.says(f"gives {theirs:.0f}, and the 99th gives {ours:.0f}")


def test_on_cifar_agreement_stays_close_to_accuracy_in_every_fifth():
    gaps = shipped("feature_interaction", "full_cifar10")["repartition"].gap
    assert abs(gaps).mean("repeat").max() < 0.05
