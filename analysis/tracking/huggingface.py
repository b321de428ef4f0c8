"""The tracker as a callback of Hugging Face's Trainer. It needs the extra `huggingface`."""

import inspect
from typing import Any

from torch.utils.data import DataLoader

from analysis.tracking.tracker import TrainerHook

try:
    import transformers
except ImportError:
    raise ImportError("The callback needs one more package: pip install transformers") from None


class TrackerCallback(TrainerHook, transformers.TrainerCallback):
    """Takes a Tracker's arguments without the model, and counts `state.global_step`.

    `data` defaults to the Trainer's training set. A dataset, also as `test`, is read through the
    Trainer's collator. The scalars go wherever the Trainer reports to, and to any logger in `log`.
    Only the first process measures. A run resumed from a checkpoint continues the saved result.
    """

    def __init__(self, data: Any = None, *arguments: Any, **options: Any) -> None:
        self.data, self.arguments, self.options = data, arguments, options

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not state.is_world_process_zero:
            return
        # A callback is told of all but the Trainer, and only that reaches its loggers.
        callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
        trainer = next(caller for caller in callers if isinstance(caller, transformers.Trainer))

        def in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
            return DataLoader(loader.dataset, args.train_batch_size, collate_fn=loader.collate_fn)

        def collated(data: Any) -> Any:
            is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
            if not is_indexed or isinstance(data, tuple | dict) or not hasattr(data[0], "keys"):
                return data
            return in_order(trainer.get_test_dataloader(data))  # It drops the unused columns.

        def report(scalars: dict[str, float], step: int) -> None:
            is_due = trainer.control.should_log  # Or its own line for this step would be lost.
            trainer.log(scalars)
            trainer.control.should_log = is_due

        data = in_order(given["train_dataloader"]) if self.data is None else collated(self.data)
        options = {"start": state.global_step, "test": collated(self.options.get("test"))}
        self.begin(given["model"], data, *self.arguments, loggers=[report], **options)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.tracker:
            self.tracker.step(state.global_step)
