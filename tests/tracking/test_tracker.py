import copy
import random

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import analysis
from analysis import features, geometry, gradients, models, partition, probing
from analysis.tracking import INSTRUMENTS, Tracker, track_checkpoints

X = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
Y, TEST = (X[:, 0] > 0).long(), (X[:20] + 1, (X[:20, 1] > 0).long())


def network():
    torch.manual_seed(1)
    layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 2)
    return nn.Sequential(*layers)


def twenty_steps(model, loader, after=lambda step: None):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step, (x, y) in enumerate((batch for _ in range(4) for batch in loader), 1):
        optimizer.zero_grad()
        cross_entropy(model(x * (1 + random.random())), y).backward()
        optimizer.step()
        after(step)
    return model.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"generator": torch.Generator().manual_seed(3)},
        lambda: {"num_workers": 1, "persistent_workers": True},
    ],
)
def test_twenty_steps_give_the_same_weights_with_and_without_the_tracker(options):
    def run(tracked):
        random.seed(0)
        model, loader = network(), DataLoader(TensorDataset(X, Y), 8, shuffle=True, **options())
        if not tracked:
            return twenty_steps(model, loader)
        everything = dict.fromkeys(INSTRUMENTS) | {
            "own": lambda m: {"drawn": torch.rand(()).item()}
        }
        tracker = Tracker(model, loader, everything, steps=1, test=TEST)
        state = twenty_steps(model, loader, lambda step: tracker.step())
        assert tracker.result.step.values.tolist() == [*range(21)]
        return state

    torch.testing.assert_close(run(tracked=True), run(tracked=False), rtol=0, atol=0)


def test_readings_equal_the_instruments_and_are_saved_as_they_come(tmp_path):
    model, path, copies = network(), tmp_path / "run.nc", {}
    chosen = dict.fromkeys(INSTRUMENTS) | {"partition": {"radius": 0.5}, "features": {"k": 3}}
    tracker = Tracker(model, (X, Y), chosen, steps=[0, 3, 20], test=TEST, path=path)

    def after(step):
        tracker.step()
        copies[step] = copy.deepcopy(model)
        assert analysis.load(path).step.values.tolist() == [s for s in (0, 3, 20) if s <= step]

    twenty_steps(model, DataLoader(TensorDataset(X, Y), 8), after)
    xr.testing.assert_identical(analysis.load(path), tracker.result)
    end, g = tracker.result.sel(step=20), [geometry.geometry_at(copies[s], (6,)) for s in (3, 20)]
    assert_allclose(end["geometry"].participation_ratio, g[1].participation_ratio, rtol=1e-4)
    assert_allclose(end["geometry"].velocity, 1 - geometry.correlation(g[0].G, g[1].G), rtol=1e-4)
    counted = partition.local_complexity(model, X, radius=0.5).crossings
    assert_allclose(end["partition"].local_complexity, counted.sum() / 40, rtol=1e-4)
    bias = gradients.gradient_bias(
        model, cross_entropy, probing.rows_of(probing.sample((X, Y), 256), slice(20)), TEST
    )
    assert_allclose(end["gradients"].gap, bias.gap, rtol=1e-4)
    tensor = features.tensor_of_models([copies[3], model], TEST, k=3, corr_threshold=0.5)
    assert_allclose(end["features"].soft_overlap, tensor.soft_overlap[0, 1], rtol=1e-4)
    similarity = tracker.result["guidance"].similarity.values
    assert np.allclose(similarity[0].diagonal(), 1) and similarity[2].diagonal().min() < 0.99


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_an_exception_in_forward_leaves_no_hook_and_no_changed_mode(instrument):
    model = network()
    model[3].eval()
    tracker = Tracker(model, (X, Y), instrument, steps=1, test=TEST)
    model[4].forward = lambda x: 1 / 0
    with pytest.warns(UserWarning, match=f"Step 1 has no '{instrument}': division by zero"):
        tracker.step()
    with pytest.raises(ZeroDivisionError):
        Tracker(model, (X, Y), instrument, test=TEST)
    assert [module.training for module in model] == [True, True, True, False, True]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    del model[4].forward
    tracker.step()
    is_missing = tracker.result[instrument].to_dataset().to_dataarray().isnull()
    assert is_missing.groupby("step").all(...).values.tolist()[1:] == [True, False]


def test_a_token_model_is_tracked_at_its_embedding():
    model, tokens = models.Transformer(9, 2, width=8, padding=0), torch.randint(1, 9, (12, 5))
    result = Tracker(model, (tokens, Y[:12]), ["geometry", "partition"]).result
    assert result["partition"].attrs["at"] == "embedding"
    assert result["partition"].local_complexity > 0 and result["geometry"].participation_ratio >= 1


@pytest.mark.parametrize("factor", [1 / 64, 8])
@pytest.mark.parametrize("reads_tokens", [True, False])
def test_readings_at_a_layer_do_not_follow_its_scale(reads_tokens, factor):
    first = nn.Embedding(9, 8, padding_idx=0) if reads_tokens else nn.Linear(1, 8, bias=False)
    model = nn.Sequential(first, nn.Linear(8, 30), nn.ReLU(), nn.Flatten(), nn.Linear(180, 2))
    tokens = torch.randint(1, 9, (40, 6))
    tokens[::2, 4:] = 0
    x, at = (tokens, None) if reads_tokens else (X[..., None], "0")
    tracker = Tracker(model, (x, Y), ["partition", "geometry"], steps=1, at=at)
    model[0].weight.data *= factor
    model[1].weight.data /= factor
    tracker.step()
    before, after = (tracker.result.sel(step=step) for step in (0, 1))
    assert after["partition"].local_complexity == before["partition"].local_complexity > 0
    assert_allclose(after["partition"].radius, factor * before["partition"].radius)
    assert_allclose(after["geometry"].eigenvalue, before["geometry"].eigenvalue)
    assert after["geometry"].velocity < 1e-9


@pytest.mark.parametrize(
    "form",
    [
        lambda bias: bias[0].item(),
        lambda bias: bias[0],
        lambda bias: bias[:1],
        lambda bias: bias[0].bfloat16(),
        lambda bias: bias.detach().numpy()[0],
        lambda bias: bias.detach().numpy()[:1],
        lambda bias: xr.DataArray(bias[0].detach().numpy()),
        lambda bias: {"bias": bias[0]},
    ],
)
def test_a_function_may_return_one_number_in_any_form(form):
    model, logged = network(), []
    nn.init.constant_(model[0].bias, 0.5)
    own = {"bias": lambda m: form(m[0].bias)}
    tracker = Tracker(model, (X, Y), own, steps=1, log=lambda scalars, _: logged.append(scalars))
    nn.init.constant_(model[0].bias, 2)
    tracker.step()
    assert tracker.result["bias"].bias.values.tolist() == [0.5, 2]
    assert logged == [{"bias/bias": 0.5}, {"bias/bias": 2}]


@pytest.mark.parametrize("returned", [None, X[0], (1, 2), {"sizes": [1, 2]}])
def test_what_is_no_number_is_refused(returned):
    with pytest.raises(TypeError, match="is not one number"):
        Tracker(network(), (X, Y), {"own": lambda _: returned})


@pytest.mark.parametrize("start", [0, 2])
def test_a_run_that_would_be_lost_is_kept(tmp_path, start):
    def run(steps, **options):
        tracker = Tracker(network(), (X, Y), "performance", steps=1, path=path, **options)
        for _ in range(steps):
            tracker.step()
        return tracker.result

    path = tmp_path / "run.nc"
    finished = run(4)
    with pytest.warns(UserWarning, match="held another run") as told:
        again = run(1, start=start)
    assert len(told) == 1
    run(2, start=start + 1)  # It only adds to the file.
    (copy,) = (tmp_path / "earlier").iterdir()
    xr.testing.assert_identical(analysis.load(copy), finished)
    assert analysis.load(path).step.size == again.step.size + 2


@pytest.mark.parametrize("options", [{}, {"start": 3}, {"steps": [50]}])
@pytest.mark.parametrize(
    "write", [lambda p: p.write_text("notes"), lambda p: analysis.save(xr.Dataset({"a": 1}), p)]
)
def test_any_other_file_is_refused_at_once(tmp_path, write, options):
    write(path := tmp_path / "run.nc")
    contents = path.read_bytes()
    with pytest.raises(ValueError, match="Give another `path`"):
        Tracker(network(), (X, Y), path=path, **options)
    assert path.read_bytes() == contents


@pytest.mark.filterwarnings("ignore:.*held another run")
def test_a_continued_run_keeps_what_was_measured(tmp_path):
    first = Tracker(network(), (X, Y), steps=2, path=tmp_path / "run.nc")
    for step in (2, 4):
        first.step(step)
    second = Tracker(network(), (X, Y), steps=3, path=tmp_path / "run.nc", start=2)
    second.step()
    assert analysis.load(tmp_path / "run.nc").step.values.tolist() == [0, 2, 3]


@pytest.mark.parametrize(("guide", "groups"), [(network(), []), (None, ["guidance_after_1"])])
def test_similarity_to_the_start_is_not_continued_against_another_model(tmp_path, guide, groups):
    options = {"instruments": {"guidance": {"guide": guide}}, "path": tmp_path / "run.nc"}
    Tracker(network(), (X, Y), steps=1, **options).step()
    (resumed := Tracker(network(), (X, Y), steps=1, start=1, **options)).step()
    assert [*resumed.result.children] == ["guidance", *groups]


def test_checkpoints_give_what_the_live_tracker_gave(tmp_path):
    model, names = network(), {5: "epoch=9-step=5.ckpt", 10: "run2_10.pt", 20: "last.pth"}
    chosen = {"performance": None, "geometry": None, "partition": {"radius": 0.5}}
    tracker = Tracker(model, (X, Y), chosen, steps=[5, 10, 15, 20])

    def after(step):
        tracker.step()
        if step in names:
            torch.save(
                {"state_dict": model.state_dict(), "global_step": step}, tmp_path / names[step]
            )
        elif step == 15:
            (tmp_path / "checkpoint-15").mkdir()
            save_file(model.state_dict(), tmp_path / "checkpoint-15" / "model.safetensors")

    twenty_steps(model, DataLoader(TensorDataset(X, Y), 8), after)
    fresh = network()
    xr.testing.assert_equal(track_checkpoints(fresh, tmp_path, (X, Y), chosen), tracker.result)
    assert torch.equal(fresh[0].weight, network()[0].weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"instruments": ["partiton"]}, "Did you mean 'partition'"),
        ({"instruments": {"partition": {"radios": 1}}}, "Did you mean 'radius'"),
        ({"instruments": "gradients"}, "Give `test`"),
        ({"steps": 0}, "steps must be a whole number"),
    ],
)
def test_a_bad_request_fails_before_training(arguments, message):
    with pytest.raises(ValueError, match=message):
        Tracker(network(), (X, Y), **arguments)


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_callback_counts_optimiser_steps_and_disturbs_nothing(tmp_path):
    lightning = pytest.importorskip("lightning")
    from analysis.tracking.lightning import TrackerCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fitted(callbacks, steps, **resume):
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path, f"{len(callbacks)}-{steps}")
        quiet = {"logger": logger, "enable_progress_bar": False, "enable_checkpointing": False}
        module, loader = Module(), DataLoader(TensorDataset(X, Y), 4, shuffle=True)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=steps,
            accumulate_grad_batches=2,
            callbacks=callbacks,
            **quiet,
        )
        trainer.fit(module, loader, **resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.state_dict()

    callback = TrackerCallback(
        (X, Y), INSTRUMENTS, part="net", steps=5, test=TEST, path=tmp_path / "run.nc"
    )
    torch.testing.assert_close(fitted([callback], 10), fitted([], 10), rtol=0, atol=0)
    assert callback.result.step.values.tolist() == [0, 5, 10]
    live = callback.result["performance"].train_loss.sel(step=10)
    assert track_checkpoints(network(), tmp_path, (X, Y))["performance"].train_loss == live
    logged = pd.read_csv(tmp_path / "1-10/version_0/metrics.csv", index_col="step")
    assert logged["performance/train_loss"][10] == pytest.approx(live.item())
    fitted([callback], 15, ckpt_path=tmp_path / "last.ckpt")
    assert analysis.load(tmp_path / "run.nc").step.values.tolist() == [0, 5, 10, 15]


@pytest.mark.parametrize(("steps", "measured"), [(100, [0, 105, 203]), ([10, 12, 200], [14, 203])])
def test_a_chosen_step_is_measured_when_it_is_passed(steps, measured):
    tracker = Tracker(network(), (X, Y), "performance", steps=steps)
    for examples in range(7, 300, 7):
        tracker.step(examples)
    assert tracker.result.step.values.tolist() == measured


def test_names_with_a_slash_are_stored_with_an_underscore(tmp_path):
    own = {"my/own": lambda _: xr.Dataset({"val/loss": 0.5})}
    Tracker(network(), (X, Y), own, path=tmp_path / "run.nc")
    assert analysis.load(tmp_path / "run.nc")["my_own"].val_loss.item() == 0.5
    with pytest.raises(ValueError, match="Rename one"):
        Tracker(network(), (X, Y), {"own": lambda _: {"a/b": 1, "a_b": 2}})
