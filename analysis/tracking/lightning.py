"""The tracker as a Lightning callback. It needs the extra `lightning`."""

from typing import Any

from analysis.tracking.tracker import TrainerHook

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError:
    raise ImportError("The callback needs one more package: pip install lightning") from None


class TrackerCallback(TrainerHook, Callback):
    """Takes a Tracker's arguments without the model, and counts `trainer.global_step`.

    `part` names the submodule to measure, for a LightningModule without a `forward` of its own.
    Only the first process measures. A run resumed from a checkpoint continues the saved result.
    The scalars go to the trainer's own loggers, and to any in `log`.
    """

    def __init__(self, *arguments: Any, part: str = "", **options: Any) -> None:
        self.arguments, self.part, self.options = arguments, part, options

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            model = pl_module.get_submodule(self.part)
            self.begin(model, *self.arguments, loggers=trainer.loggers, start=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *others: object, **named: object) -> None:
        if self.tracker:
            self.tracker.step(trainer.global_step)
