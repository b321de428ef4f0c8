from analysis.notebook import shipped
from replications.guidance import toy
from replications.guidance.alternatives import by_target
from replications.guidance.judging import chosen, has_settled


def means(result):
    return chosen(result).mean("repeat").to_series()


def test_the_opening_and_the_close_describe_the_shipped_runs(article):
    repeated = shipped("guidance", "full_repeats")
    for name in ("guides", "copy_paste"):
        result = repeated[name].to_dataset()
        scores = means(result)
        assert min(scores["trained"], scores["untrained"]) > scores["none"] + 0.05
        assert has_settled(result).sel(guide=["none", "trained", "untrained"]).all()
    own = repeated["guides"].guide_accuracy.sel(guide="trained")
    assert article.says(f"the {own.mean():.0%} that the trained guide scores") and own.size == 12
    controls = means(shipped("guidance")["controls"].to_dataset())
    assert abs(controls["raw input"] - controls["untrained"]) < 0.03
    parity = means(repeated["parity"].to_dataset())
    assert article.says(f"costs it {100 * (parity['none'] - parity['trained']):.0f} points")


def test_the_race_between_the_kinds_of_help(article):
    results = by_target(shipped("guidance")["alternatives"].to_dataset()).values()
    main, bare, rnn = map(means, results)
    assert [own.idxmax() for own in (main, bare, rnn)] == ["identity start"] * 2 + ["Kaiming start"]
    assert main["auxiliary"] > main["trained"] and bare["auxiliary"] > bare["safeguarded"]
    for words in [
        f"guidance reaches {main['trained']:.0%} and ours {main['safeguarded']:.0%}",
        f"distillation's {main['distillation']:.0%}",
        f"{main['auxiliary']:.0%} too, and the identity start {main['identity start']:.0%}",
        f"formula stays at {bare['trained']:.0%}",
        f"{bare['safeguarded']:.0%}, against the identity start's {bare['identity start']:.0%}",
        f"gets {rnn['trained']:.0%} with its guide, and {rnn['Kaiming start']:.0%}",
    ]:
        assert article.says(words)
    improving = [own.arm[~has_settled(own)].values.tolist() for own in results]
    assert improving == [["safeguarded"], [], ["trained"]]


def ends(*settings):
    found = toy.train(*settings)
    return found.alone.accuracy[-1], found.guided.accuracy[-1]


def test_the_playground_does_what_the_text_says():
    deep = toy.train(24, "trained", 1, "on")
    assert max(gram.abs().max() for gram in deep.alone.grams) < 1e-3
    assert deep.guided.grams[-1].abs().max() > 0.1
    assert deep.alone.accuracy[-1] < 0.13 < 0.2 < deep.guided.accuracy[-1]
    assert ends(24, "untrained", 1, "on")[1] > 0.2
    assert ends(24, "trained", 1, "off")[1] < 0.13
    alone, guided = ends(3, "trained", 1, "on")
    assert abs(guided - alone) < 0.04


def test_guides(article):
    result = article.result("guides")
    alone, trained, untrained = means(result)
    assert article.says(
        f"gets {alone:.0%} right alone, {trained:.0%} under the trained guide, and {untrained:.0%}"
    )
    assert article.says(f"ahead by {100 * (trained - untrained):.0f} points")
    assert [*article.verdicts("guides").values()] == ["holds", "holds", "fails"]
    assert chosen(result).std("repeat").idxmax() == "none"


def test_auxiliary(article):
    alone, guided, helped = 100 * means(article.result("auxiliary"))
    assert article.says(
        f"gain {helped - alone:.0f} points, and the trained guide gains {guided - alone:.0f}."
    )
    assert [*article.verdicts("auxiliary").values()] == ["holds", "inconclusive"]


def test_probes(article):
    result = article.result("probes").mean("repeat")
    trained, untrained = result.accuracy.isel(layer=-1).values
    assert article.says(f"gets {untrained:.0%} right") and article.says(f"against {trained:.0%}")
    assert article.says(f"already give {result.from_input.mean():.0%}")
    assert [*article.verdicts("probes").values()] == ["holds", "fails"]
