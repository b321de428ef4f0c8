"""Rules for a `Study`'s parameters. Each takes a name and a value, and returns that or raises."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

from pydantic import PlainValidator, TypeAdapter, ValidationError

from analysis import checks, models
from analysis.notebook import kinds

Rule = Callable[[str, Any], Any]


def _rule(kind: Any) -> Rule:
    adapter = TypeAdapter(kind)

    def check(name: str, value: Any) -> Any:
        try:
            return adapter.validate_python(value, context={"name": name})
        except ValidationError as error:
            raise ValueError(kinds.problems(error, name).replace(f"{name} {name}", name)) from None

    return check


def _around(wrap: Callable[[Any], Any], rule: Rule) -> Rule:
    def check(name: str, value: Any) -> Any:
        return _rule(wrap(Annotated[object, PlainValidator(lambda v: rule(name, v))]))(name, value)

    return check


def whole(least: int = 1) -> Rule:
    return _rule(kinds.whole(least))


def real(low: float = 0, high: float = float("inf"), *, closed: bool = False) -> Rule:
    return _rule(kinds.real(low, high, closed=closed))


def choice(options: Iterable[str]) -> Rule:
    known = list(options)
    return lambda name, value: checks.one_of(name, value, known)


def optional(rule: Rule) -> Rule:
    return _around(kinds.optional, rule)


def many(rule: Rule, *, spaces: bool = True) -> Rule:
    return _around(partial(kinds.many, spaces=spaces), rule)


def several(rule: Rule) -> Rule:
    return _around(kinds.several, rule)


def some_of(options: Iterable[str]) -> Rule:
    known = list(options)

    def check(name: str, value: Any) -> list[str]:
        chosen = many(choice([*known, "all"]))(name, value)
        return [option for option in known if option in chosen or "all" in chosen]

    return check


flag, text, image_size = _rule(kinds.Flag), _rule(kinds.Text), _rule(kinds.ImageSize)
file_name, folder, zoo_name = _rule(kinds.FileName), _rule(kinds.Folder), choice(models.ZOO)
# The Study also checks that a `model` takes the data.
model, any_model = _rule(kinds.Model), _rule(kinds.Model)


def own_files() -> dict[str, Rule]:
    files = dict.fromkeys(["weights", "tokenizer"], optional(text))
    sizes = {"image_size": image_size, "text_length": whole()}
    return files | {"labels": optional(many(text, spaces=False)), **sizes, "estimate": flag}
