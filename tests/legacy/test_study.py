import json

import numpy as np
import pytest
import torch
import xarray as xr

import analysis
from analysis.notebook import Study, claims, rules, sweep


@pytest.fixture
def start(tmp_path):
    np.savez(tmp_path / "table.npz", x=np.eye(10), y=np.arange(10) % 2)

    def make(**changes):
        namespace = {"seed": 0, "repeats": 3, "device": "cpu", "model": "mlp", "experiments": "all"}
        namespace |= {"optimizer": "adam", "lr": 0.1, "steps": 5, "batch_size": 4, "sizes": [1]}
        namespace |= {"dataset": tmp_path / "table.npz", "output_dir": tmp_path, "result_name": "r"}
        namespace |= {"norm": True, "depth": 1, **changes}
        extra = {"sizes": rules.many(rules.whole()), "depth": rules.optional(rules.whole())}
        return Study(namespace, ["first", "second"], norm=rules.flag, **extra), namespace

    return make


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("lr", "1e-3", 0.001),
        ("lr", 1, 1.0),
        ("steps", "1e3", 1000),
        ("steps", 1000.0, 1000),
        ("norm", "false", False),
        ("depth", "none", None),
        ("sizes", "[1,2]", [1, 2]),
        ("sizes", "(3, 4)", [3, 4]),
        ("sizes", 7, [7]),
        ("experiments", "all", ["first", "second"]),
        ("experiments", "second", ["second"]),
        ("experiments", "['second', \"first\"]", ["first", "second"]),
    ],
)
def test_text_means_what_it_says(start, name, given, meant):
    study, namespace = start(**{name: given})
    assert namespace[name] == study.parameters[name] == meant
    assert type(namespace[name]) is type(meant)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"In": ["", "# Parameters\nstep = 7\n", "check"]},
            "parameter 'step'. Did you mean 'steps'",
        ),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": True}, "steps must be a whole number"),
        ({"lr": "nan"}, "lr must be a number above 0"),
        ({"lr": -1, "norm": "maybe"}, "lr must be.*\nnorm must be true or false"),
        ({"experiments": "frist"}, "Did you mean 'first'"),
        ({"experiments": "[]"}, "one or more"),
        ({"model": "cnn"}, "takes images"),
        ({"dataset": "fashon-mnist"}, "Did you mean 'fashion-mnist'"),
        ({"output_dir": f"{__file__}/results"}, "not a folder you can write to"),
        ({"result_name": "../r"}, "plain name"),
    ],
)
def test_a_bad_parameter_names_its_fix(start, changes, message):
    with pytest.raises(ValueError, match=message):
        start(**changes)


def test_a_sweep_labels_each_point():
    def protocol(scale, sign):
        return {"value": scale * xr.DataArray([1, 2], dims="layer") * (1 if sign == "plus" else -1)}

    result = sweep(protocol, scale=[3, 1, 2], sign=["plus", "minus"])
    assert result.value.dims == ("scale", "sign", "layer")
    assert result.value.sel(scale=1, sign="minus").values.tolist() == [-1, -2]
    assert result.scale.values.tolist() == [3, 1, 2]
    with pytest.raises(ZeroDivisionError, match=r"point \{'n': 0\}"):
        sweep(lambda n: {"v": 1 / n}, n=[1, 0])


def test_arms_of_a_repeat_are_paired_and_repeats_differ(start):
    def draws(seed):
        study, _ = start(seed=seed)
        return study.sweep(lambda arm, seed: {"v": torch.rand(()).item()}, arm=["a", "b"]).v

    first = draws(0)
    assert (first.sel(arm="a") == first.sel(arm="b")).all()
    assert first.equals(draws(0))
    assert len({*first.values.flat, *draws(1).values.flat}) == 6


def test_the_saved_result_has_groups_claims_and_provenance(start, tmp_path):
    study, _ = start(lr="1e-2")
    for statement in ("replaced", "<b>kept</b>"):
        study.record("first", xr.Dataset({"v": 1}), claims.greater(statement, [1, 1, 1], 0, "zero"))
    study.save()
    tree = analysis.load(tmp_path / "r.nc")
    assert set(tree.children) == {"first", "claims"}
    assert tree["claims"].verdict.to_series().to_dict() == {"<b>kept</b>": "holds"}
    assert (tree.attrs["format_version"], tree.attrs["device"]) == (1, "cpu")
    assert json.loads(tree.attrs["parameters"])["lr"] == 0.01
    assert json.loads(tree.attrs["versions"])["numpy"] == np.__version__
    for text in ("&lt;b&gt;kept", "not corrected for multiplicity", "not run: second"):
        assert text in study._repr_html_()


def test_values_to_compare_are_sorted_and_must_be_two_or_more():
    assert rules.several(rules.whole())("widths", "64,8") == [8, 64]
    with pytest.raises(ValueError, match="two or more"):
        rules.several(rules.whole())("widths", 8)


def test_the_images_that_a_table_lists_are_among_its_sources(start, nico):
    rows = [f"{file.relative_to(nico.parent)},{file.parent.name}" for file in nico.glob("dim/b*/*")]
    (nico.parent / "images.csv").write_text("\n".join(["image,label", *rows]))

    def hashes():
        attributes = start(dataset=nico.parent / "images.csv")[0].result().attrs
        return attributes["sources"], attributes["data_hash"], attributes["model_hash"]

    before = hashes()
    (nico / "dim/bus/0.jpg").write_bytes((nico / "dim/cat/0.jpg").read_bytes())
    assert [a == b for a, b in zip(before, hashes(), strict=True)] == [False, False, True]


def test_a_skipped_experiment_is_visible_and_leaves_the_request_on_record(start, capsys):
    study, namespace = start()
    with study.skipping(["second", "never asked for"]):
        raise ValueError("It has <no> layer.")
    assert (namespace["experiments"], study.parameters["experiments"]) == (
        ["first"],
        ["first", "second"],
    )
    assert json.loads(study.result().attrs["skipped"]) == {"second": "It has <no> layer."}
    assert "Skipped second. It has <no> layer." in capsys.readouterr().out
    assert "It has &lt;no&gt; layer." in study._repr_html_()
