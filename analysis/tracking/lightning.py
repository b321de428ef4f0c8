"""The tracker as a Lightning callback. It needs the extra `lightning`."""

from typing import Any

import xarray as xr

from analysis.tracking.tracker import Tracker, as_functions

try:
    from lightning.pytorch import Callback
except ImportError:
    raise ImportError("The callback needs one more package: pip install lightning") from None


class TrackerCallback(Callback):
    """Takes a Tracker's arguments without the model, and counts `trainer.global_step`.

    `part` names the submodule to measure, for a LightningModule without a `forward` of its own.
    Only the first process measures. A run resumed from a checkpoint continues the saved result.
    The scalars go to the trainer's own loggers, and to any in `log`.
    """

    def __init__(self, *arguments: Any, part: str = "", **options: Any) -> None:
        self.arguments, self.part, self.options = arguments, part, options
        self.tracker: Tracker | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            model = pl_module.get_submodule(self.part)
            log = [*trainer.loggers, *as_functions(self.options.get("log"))]
            options: Any = self.options | {"log": log, "start": trainer.global_step}
            self.tracker = Tracker(model, *self.arguments, **options)

    def on_train_batch_end(self, trainer: Any, *others: Any, **named: Any) -> None:
        if self.tracker:
            self.tracker.step(trainer.global_step)

    @property
    def result(self) -> xr.DataTree:
        if self.tracker is None:
            raise ValueError("Nothing was measured in this process. Call fit, or load the `path`.")
        return self.tracker.result
