"""The shipped notebooks and their presets."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from analysis import checks
from analysis.files import SHIPPED, read_text, replacing

FOLDER = SHIPPED / "notebooks"
NOTEBOOKS = [  # One for each paper. These run when none is named.
    "geometry_bias",
    "partition_density",
    "guidance",
    "feature_interaction",
    "gradient_directions",
]
STUDIES = [*NOTEBOOKS, "compare_architectures"]  # These train, and have shipped results.
EVERY_NOTEBOOK = [*STUDIES, "inspect_model"]

_LARGEST_YAML = 100_000  # Bytes; and values, since an alias repeats a list at no cost.
_DEEPEST_YAML = 3  # Names, their values in a grid, and the entries of each.

Cell = dict[str, Any]


def find(name_or_path: str) -> Path:
    """A shipped notebook by name, or any notebook by path."""
    path = Path(name_or_path).expanduser()
    if path.suffix == ".ipynb" and path.is_file():
        return path
    name = name_or_path.removesuffix(".ipynb")
    if name not in EVERY_NOTEBOOK:
        message = checks.unknown("notebook", name_or_path, EVERY_NOTEBOOK)
        raise ValueError(f"{message} Or give the path of an existing .ipynb file.")
    return FOLDER / f"{name}.ipynb"


def cells(notebook: Path) -> list[Cell]:
    """The type, tags and source of each cell, without its outputs."""
    try:
        return [
            {
                "cell_type": cell["cell_type"],
                "metadata": {"tags": cell["metadata"].get("tags", [])},
                "source": "".join(cell["source"]),
            }
            for cell in json.loads(notebook.read_bytes())["cells"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{notebook} is not a readable notebook: {error!r}") from None


def tagged(cells: list[Cell], *tags: str) -> list[str]:
    return [cell["source"] for cell in cells if {*tags} & {*cell["metadata"]["tags"]}]


def experiments(cells: list[Cell]) -> list[str]:
    """The names in the cells' `experiment:` tags."""
    tags = (tag.partition(":") for cell in cells for tag in cell["metadata"]["tags"])
    return [*dict.fromkeys(name for kind, _, name in tags if kind == "experiment")]


def presets(notebook: Path, original: str) -> dict[str, Path]:
    """Those beside the notebook, and else those of the shipped `original`."""
    folders = [FOLDER / "presets" / original, notebook.parent / "presets" / original]
    folders.append(notebook.parent / "presets" / notebook.stem)
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}


def preset(notebook: Path, name: str, original: str) -> dict[str, Any]:
    files = presets(notebook, original)
    return read_yaml(files[checks.one_of(f"{notebook.stem} preset", name, files)])


def read_yaml(file: Path) -> dict[str, Any]:
    import yaml

    if file.stat().st_size > _LARGEST_YAML:
        raise ValueError(f"{file} is over the limit of {_LARGEST_YAML:,} bytes. Split it.")
    text = read_text(file) if file.read_bytes().strip() else ""
    try:
        _require_shallow(file, yaml.compose(text, yaml.SafeLoader))
        values = yaml.safe_load(text)
    except RecursionError:
        raise _too_deep(file) from None
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise ValueError(f"{file} must hold one `name: value` on each line.")
    return values or {}


def _require_shallow(file: Path, document: Any) -> None:
    """Before any value is built, as aliases can make a small file endless."""
    level = [document] if document else []
    for _ in range(_DEEPEST_YAML + 1):
        nested = [node for node in level if node.id != "scalar"]
        if sum(len(node.value) for node in nested) > _LARGEST_YAML:
            raise ValueError(f"{file} is over the limit of {_LARGEST_YAML:,} values. Split it.")
        level = [child for node in nested if node.id == "sequence" for child in node.value]
        level += [x for node in nested if node.id == "mapping" for pair in node.value for x in pair]
    if nested:
        raise _too_deep(file)


def _too_deep(file: Path) -> ValueError:
    return ValueError(
        f"{file} is nested over the limit of {_DEEPEST_YAML} levels, or refers to itself. "
        "Write each line as `name: [value, value]`."
    )


def copy_to(folder: Path) -> list[Path]:
    """Copy the notebooks and presets out for editing. A file that was edited is never replaced."""
    sources = [*map(find, EVERY_NOTEBOOK), *sorted(FOLDER.glob("presets/*/*.yaml"))]
    targets = {source: folder / source.relative_to(FOLDER) for source in sources}
    for source, target in targets.items():
        if target.exists() and target.read_bytes() != source.read_bytes():
            raise ValueError(f"{target} exists and differs. Move it, or choose another folder.")
    for source, target in targets.items():
        if not target.exists():
            with replacing(target) as temporary:
                shutil.copyfile(source, temporary)
    return list(targets.values())


def assignments(source: str) -> dict[str, tuple[str, str]]:
    """Each parameter's value and help comment, as written, also if a formatter wrapped the line."""
    source = re.sub(r"= \(\n +(.*)\n\)$", r"= \1", source, flags=re.MULTILINE)  # One long value.
    source = re.sub(r",?\n(?=[])}])|(?<=[\[({])\n +", "", source)  # Inside the brackets.
    source = re.sub(r",\n +", ", ", source)  # Between the items.
    found = re.findall(r"^(\w+)(?::[^=\n]+)? *= *(.*?)(?:  # (.*))?$", source, re.MULTILINE)
    return {name: (value, meaning) for name, value, meaning in found}
