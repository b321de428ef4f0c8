"""A request that is far too large is refused in words, before any work."""

import sys
from pathlib import Path

import pytest

from analysis import catalogue, data, runtime
from analysis.cli import main
from analysis.cli.plan import plan_sweep, read_grid
from analysis.notebook import definitions, parameters


@pytest.mark.parametrize(
    ("notebook", "name", "value", "words"),
    [
        (
            "partition_density",
            "steps",
            "1e12",
            "is 1,000,000,000,000, over the limit of 10,000,000",
        ),
        ("partition_density", "cnn_steps", "1e8", "limit of 10,000,000"),
        ("partition_density", "width", "1000000", "limit of 16,384"),
        ("partition_density", "widths", "16,1e6", "limit of 16,384"),
        ("partition_density", "depth", "1e5", "limit of 1,000"),
        ("partition_density", "repeats", "1e6", "limit of 1,000"),
        ("partition_density", "batch_size", "1e9", "limit of 1,000,000"),
        ("partition_density", "image_size", "100000", "limit of 16,384"),
        ("partition_density", "n_examples", "1e300", "limit of 100,000,000"),
        ("partition_density", "seed", "1e30", "over the limit"),
        ("partition_density", "lr", "1e300", "over the limit"),
        ("partition_density", "decays", [*range(2000)], "limit of 1,000"),
        ("partition_density", "steps", "inf", "must be a whole number"),
        ("partition_density", "steps", "9" * 5000, "must be a whole number"),
        ("partition_density", "widths", "[" * 5000 + "]" * 5000, "must be a whole number"),
        ("partition_density", "input_scale", "nan,1", "Give auto"),
        ("geometry_bias", "n_models", "1e9", "limit of 1,000,000"),
        ("feature_interaction", "members", "1e6", "limit of 10,000"),
    ],
    ids=lambda given: str(given)[:20],
)
def test_a_value_over_its_limit_is_named_with_that_limit(notebook, name, value, words):
    path = catalogue.find(notebook)
    study = definitions.load(path, catalogue.cells(path), {})
    with pytest.raises(parameters.ParameterError, match=f"^{name}:? .*{words}") as caught:
        study.values(**{name: value})
    assert len(str(caught.value)) < 200


def test_sizes_that_do_not_fit_together_are_refused(tmp_path, capsys):
    sizes = ["-p", "width", "16000", "-p", "depth", "1000"]
    assert main(["run", "partition_density", *sizes, "--out", str(tmp_path)]) == 2
    assert "width 16000 and depth 1000 needs about 2,046" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_free_memory_heeds_a_limit_on_the_process(monkeypatch):
    monkeypatch.setattr("psutil.Process.rlimit", lambda process, kind: (1000, 1000))
    assert runtime.free_memory(runtime.CPU) == 0


def doubled(form):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{i + 1}: &a{i + 1} {form.replace('?', f'*a{i}')}\n" for i in range(50)
    )


@pytest.mark.parametrize(
    "text",
    [
        "seed: " + "[" * 20_000 + "]" * 20_000,
        "seed: " + "{a: " * 50 + "1" + "}" * 50,
        "seed: &loop [*loop]",
        "&loop {seed: *loop}",
        doubled("[?, ?]"),
        doubled("{<<: [?, ?]}"),
        f"seed: &many {[*range(1000)]}\nlr: [{'*many, ' * 1000}]",
        f"seed: {[*range(50_000)]}",
    ],
    ids=["lists", "mappings", "loop", "root loop", "aliases", "merges", "wide", "large"],
)
def test_an_endless_grid_is_refused(tmp_path, capsys, text):
    (grid := tmp_path / "grid.yaml").write_text(text)
    assert main(["sweep", "guidance", "--grid", str(grid), "--out", str(tmp_path)]) == 2
    assert "over the limit of" in capsys.readouterr().err


def test_a_grid_may_have_lists_as_values_and_repeat_them_by_alias(tmp_path):
    (grid := tmp_path / "grid.yaml").write_text("widths: &both [[8, 16], [4, 8]]\nsizes: *both")
    assert read_grid([[str(grid)]]) == {key: [[8, 16], [4, 8]] for key in ["widths", "sizes"]}


def test_checking_a_sweep_loads_its_data_once(small, monkeypatch):
    def counted(*arguments, **options):
        loads.append(arguments)
        return load(*arguments, **options)

    loads, load = [], data.load
    monkeypatch.setattr(data, "load", counted)
    grid = {"seed": [0, 1, 2], "lr": [0.1, 0.2]}
    assert len(plan_sweep(small, Path("out"), None, {}, grid, False).jobs) == 6
    assert len(loads) == 1
