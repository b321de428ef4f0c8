"""Where a tracker's numbers go: loggers, the real Trainer, figures, the report and export."""

from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import analysis
from analysis.cli import main
from analysis.report.saved import Saved
from analysis.tracking import INSTRUMENTS, Tracker
from analysis.tracking.huggingface import TrackerCallback
from analysis.tracking.plots import plot_tracked
from tests.figures import faults

X = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
DATA, TEST = (X, (X[:, 0] > 0).long()), (X + 1, (X[:, 1] > 0).long())


def tracked(instruments="performance", **options):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    tracker = Tracker(model, DATA, instruments, steps=5, test=TEST, **options)
    for step in (5, 10):
        analysis.training.train(model, DATA, steps=5, lr=0.05)
        tracker.step(step)
    return tracker.result


def in_tensorboard(folder, tag):
    (file,) = Path(folder).rglob("events.*")
    return {event.step: event.value for event in EventAccumulator(str(file)).Reload().Scalars(tag)}


def test_the_scalars_reach_a_function_and_tensorboard(tmp_path):
    seen = {}
    loggers = [lambda scalars, step: seen.update({step: scalars}), SummaryWriter(tmp_path)]
    losses = tracked(INSTRUMENTS, log=loggers)["performance"].test_loss.to_series().to_dict()
    assert {step: own["performance/test_loss"] for step, own in seen.items()} == losses
    assert in_tensorboard(tmp_path, "performance/test_loss") == pytest.approx(losses)
    assert {name.partition("/")[0] for name in seen[10]} == {*INSTRUMENTS}


def test_a_logger_that_fails_later_only_warns():
    with pytest.warns(UserWarning, match="was not logged"):
        assert tracked(log=lambda scalars, step: 1 / (step - 5)).step.size == 3
    with pytest.raises(TypeError, match="Give a function"):
        tracked(log="runs")


def test_under_the_real_trainer_weights_and_losses_are_the_same_and_tensorboard_has_the_readings(
    tmp_path, monkeypatch
):
    tokens = torch.randint(30, (48, 9))  # Whole steps, or transformers 4 loses one as it resumes.
    examples = [{"input_ids": row, "labels": row, "unused": "text"} for row in tokens]

    def trained(name, steps, callbacks, **resume):
        torch.manual_seed(0)
        monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / name / "logs"))
        config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2)
        options = {"max_steps": steps, "logging_steps": 5, "save_steps": 10, "use_cpu": True}
        options |= {"report_to": "tensorboard", "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path / name, **options)
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=examples, callbacks=callbacks
        )
        trainer.train(**resume)
        return model.state_dict()

    chosen = ["performance", "partition", "gradients"]
    callback = TrackerCallback(None, chosen, steps=5, test=examples[:8], path=tmp_path / "run.nc")
    torch.testing.assert_close(
        trained("with", 10, [callback]), trained("bare", 10, []), rtol=0, atol=0
    )
    own, bare = (in_tensorboard(tmp_path / name, "train/loss") for name in ("with", "bare"))
    assert own == bare and [*own] == [5, 10]
    complexity = callback.result["partition"].local_complexity.to_series().to_dict()
    assert [*complexity] == [0, 5, 10]
    assert in_tensorboard(tmp_path / "with", "train/partition/local_complexity") == pytest.approx(
        complexity
    )
    trained(
        "later", 15, [callback], resume_from_checkpoint=str(tmp_path / "with" / "checkpoint-10")
    )
    assert analysis.load(tmp_path / "run.nc").step.values.tolist() == [0, 5, 10, 15]


def test_the_live_view_is_one_picture_that_is_replaced(monkeypatch):
    shown = []

    class Handle:
        def __init__(self, image, display_id):
            shown.append([image.data])

        def update(self, image):
            shown[-1].append(image.data)

    monkeypatch.setattr("IPython.display.display", Handle)
    tracked(live=True)
    assert [len({*pictures}) for pictures in shown] == [3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_a_run_that_diverges_is_marked_on_every_curve_and_logged(instrument):
    model, seen = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2)), []
    tracker = Tracker(model, DATA, instrument, steps=1, test=TEST, log=lambda s, _: seen.append(s))
    tracker.step()
    nn.init.constant_(model[0].weight, torch.nan)
    tracker.step(9)
    with analysis.plotting.collected():
        for ax in plot_tracked(tracker.result):
            (marks,) = (line for line in ax.lines if line.get_label() == "NaN or infinite")
            assert marks.get_xdata().tolist() == [9] and ax.get_xlim()[1] > 9
    assert pd.Series(seen[0]).notna().all()
    assert instrument == "features" or pd.Series(seen[2]).isna().any()


def test_a_trackers_result_is_drawn_reported_and_exported(tmp_path):
    chosen = dict.fromkeys(INSTRUMENTS) | {"mine": lambda model: {"size": 2.0}}
    result = tracked(chosen, path=tmp_path / "run.nc")
    drawings = dict(Saved(result, None).drawings())
    assert [*drawings] == [*chosen] and not [f for made in drawings.values() for f in faults(made)]
    assert main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "index.html").read_text("utf-8").count("<img src") == len(chosen)
    assert main(["export", str(tmp_path / "run.nc"), "--experiments", "gradients"]) == 0
    assert [file.name for file in tmp_path.glob("run_export/*.pdf")] == ["gradients.pdf"]
    numbers = pd.read_csv(tmp_path / "run_export/gradients.csv").query("variable == 'gap'")
    assert numbers.value.tolist() == pytest.approx(result["gradients"].gap.values.tolist())
