"""The tracker as a callback of Hugging Face's Trainer. It needs the extra `huggingface`."""

import inspect
from typing import Any

import xarray as xr
from torch.utils.data import DataLoader

from analysis.tracking.tracker import Tracker, as_functions

try:
    import transformers
except ImportError:
    raise ImportError("The callback needs one more package: pip install transformers") from None


class TrackerCallback(transformers.TrainerCallback):
    """Takes a Tracker's arguments without the model, and counts `state.global_step`.

    `data` defaults to the Trainer's training set. A dataset, also as `test`, is read through the
    Trainer's collator. The scalars go wherever the Trainer reports to, and to any logger in `log`.
    Only the first process measures. A run resumed from a checkpoint continues the saved result.
    """

    def __init__(self, data: Any = None, *arguments: Any, **options: Any) -> None:
        self.data, self.arguments, self.options = data, arguments, options
        self.tracker: Tracker | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not state.is_world_process_zero:
            return
        trainer, loader = _calling_trainer(), given["train_dataloader"]

        def collated(data: Any) -> Any:
            if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
                return data
            if isinstance(data, tuple | dict) or not hasattr(data[0], "keys"):
                return data
            examples = trainer.get_test_dataloader(data)  # It drops the columns that are not used.
            return DataLoader(
                examples.dataset, args.train_batch_size, collate_fn=examples.collate_fn
            )

        def report(scalars: dict[str, float], step: int) -> None:
            is_due = trainer.control.should_log  # Or its own line for this step would be lost.
            trainer.log(scalars)
            trainer.control.should_log = is_due

        own = DataLoader(loader.dataset, args.train_batch_size, collate_fn=loader.collate_fn)
        options = self.options | {"start": state.global_step}
        options["log"] = [report, *as_functions(options.get("log"))]
        options["test"] = collated(options.get("test"))
        data = own if self.data is None else collated(self.data)
        self.tracker = Tracker(given["model"], data, *self.arguments, **options)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.tracker:
            self.tracker.step(state.global_step)

    @property
    def result(self) -> xr.DataTree:
        if self.tracker is None:
            raise ValueError(
                "Nothing was measured in this process. Call train, or load the `path`."
            )
        return self.tracker.result


def _calling_trainer() -> Any:
    """A callback is told of all but the Trainer, and only that reaches its loggers."""
    callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
    return next(caller for caller in callers if isinstance(caller, transformers.Trainer))
