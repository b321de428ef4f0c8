"""The work in one repeat of an experiment, from which its time is estimated."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from analysis.notebook import Setting
from analysis.notebook.estimates import Work
from replications.guidance.arms import THREE
from replications.guidance.tasks import Learner, Task

Cost = Callable[[Setting], list[Work]]


def cost_of(p: Setting, task: Task, arms: Sequence[str]) -> list[Work]:
    """Training the guide, and then the target in each arm, with the guide's passes beside it."""
    budget = task.target.budget(p)
    size, steps = budget["batch_size"], budget["steps"]
    p = p.but(weights=None)
    are_tokens = not task.on_dataset or bool(p.data.vocabulary)

    def work(learner: Learner, steps: float, label: str) -> Work:
        build, once = partial(learner.build, p), f"{task.name} {label}"
        return Work(build, task.shape(p), size, steps, are_tokens, once)

    users = p.repeats if task.guide.trained_once else 1
    works = [work(task.guide, task.guide.budget(p)["steps"] / users, "guide")]
    for arm in arms:
        runs = 1.0
        if len(p.lr_factors) > 1 and (p.tuned == "all" or arm in THREE):
            runs += len(p.lr_factors) / p.repeats
        works.append(work(task.target, runs * (1.5 * steps + 3 * p.n_test / size), arm))
        works.append(work(task.guide, runs * steps / 3, f"beside {arm}"))
    return works


def costing(task: Task, arms: Sequence[str] | Callable[[Setting], list[str]]) -> Cost:
    def cost(p: Setting) -> list[Work]:
        return cost_of(p, task, arms(p) if callable(arms) else arms)

    return cost


def in_arms(task: Task, *arms: str) -> dict[str, Any]:
    """The dimension and the cost of an experiment that has a run in each of these arms."""
    return {"arm": arms, "cost": costing(task, arms)}
