"""The shipped notebooks, with their replications and presets."""

import ast
import json
import re
import symtable
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from analysis import checks
from analysis.files import SHIPPED, read_text, replacing

FOLDER = SHIPPED / "notebooks"
# A wheel installs them beside this package, where a notebook's kernel can import them.
REPLICATIONS = (FOLDER if SHIPPED.name != "shipped" else SHIPPED.parents[1]) / "replications"
TOY = "toy"  # The tag of an article's cells that use no parameter, and that a batch run leaves out.

# A notebook is one of ours if it has a smoke preset. These are read first, and the others by name.
_FIRST = ["geometry_bias", "partition_density", "guidance"]
_FOUND = sorted(file.parent.name for file in FOLDER.glob("presets/*/smoke.yaml"))
_NAMES = [name for name in dict.fromkeys(_FIRST + _FOUND) if (FOLDER / f"{name}.ipynb").is_file()]
# Those that cite a paper run when none is named. Those with a `paper` preset have shipped results.
NOTEBOOKS = [name for name in _NAMES if (FOLDER / f"references/{name}.bib").is_file()]
_TRAINING = [name for name in _NAMES if (FOLDER / f"presets/{name}/paper.yaml").is_file()]
STUDIES = [*dict.fromkeys(NOTEBOOKS + _TRAINING)]
EVERY_NOTEBOOK = [*dict.fromkeys(STUDIES + _NAMES)]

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


def runnable_cells(notebook: Path) -> list[Cell]:
    """Its cells, unless it is a copy from version 0.1, whose experiments had no tags."""
    found = cells(notebook)
    if not experiments(found):
        raise ValueError(
            f"{notebook} has no cell tagged experiment:NAME. If it is a copy from version 0.1, run "
            "`analysis copy` again, and move your changes into the new notebook."
        )
    return found


def title(cells: list[Cell]) -> str:
    """Its first heading."""
    prose = "\n".join(cell["source"] for cell in cells if cell["cell_type"] == "markdown")
    found = re.search("^#+ *(.*)", prose, re.MULTILINE)
    return found[1].replace("`", "") if found else ""


def tagged(cells: list[Cell], *tags: str) -> list[str]:
    return [cell["source"] for cell in cells if {*tags} & {*cell["metadata"]["tags"]}]


def experiments(cells: list[Cell]) -> list[str]:
    """The names in the cells' `experiment:` tags."""
    tags = (tag.partition(":") for cell in cells for tag in cell["metadata"]["tags"])
    return [*dict.fromkeys(name for kind, _, name in tags if kind == "experiment")]


def replication(cells: list[Cell]) -> str | None:
    """The name of the one that its `check` cell imports. Without one, its cells hold it all."""
    found = re.search(r"^from replications\.(\w+)", "\n".join(tagged(cells, "check")), re.MULTILINE)
    return found[1] if found else None


def is_replication(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "replications"


def replications_of(notebook: Path) -> Path:
    """The copy beside the notebook, or else the installed folder."""
    copy = notebook.parent / "replications"
    return copy if (copy / "__init__.py").is_file() else REPLICATIONS


def modules(notebook: Path, cells: list[Cell]) -> dict[str, str]:
    """The source of each module that it may import from `replications`, by its path in there."""
    if not replication(cells):
        return {}
    folder = replications_of(notebook)
    files = [file for file in sorted(folder.rglob("*.py")) if file.parent.name[0] != "."]
    return {file.relative_to(folder).as_posix(): file.read_text("utf-8") for file in files}


def parameters(notebook: Path, cells: list[Cell]) -> dict[str, tuple[str, str]]:
    """Each one's default and help, as written. Those in the parameters cell come first."""
    in_cell = assignments("".join(tagged(cells, "parameters")[:1]))
    if not (name := replication(cells)):
        return in_cell
    declared = {"result_name": (f'"{name}"', "The result's file name, without .nc.")}
    folder = replications_of(notebook)
    for file in [folder / "common.py", *sorted(folder.glob(f"{name}/*.py"))]:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "parameter":
                key, default, meaning = node.args[:3]
                written = ast.unparse(default).replace("'", '"')
                declared[getattr(key, "value", "")] = written, getattr(meaning, "value", "")
    return in_cell | {key: own for key, own in declared.items() if key not in in_cell}


def presets(notebook: Path, original: str) -> dict[str, Path]:
    """Those beside the notebook, and else those of the shipped `original`."""
    folders = [FOLDER / "presets" / original, notebook.parent / "presets" / original]
    folders.append(notebook.parent / "presets" / notebook.stem)
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}


def preset(notebook: Path, name: str, original: str) -> dict[str, Any]:
    files = presets(notebook, original)
    return read_yaml(files[checks.one_of(f"{notebook.stem} preset", name, files)])


def read_yaml(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _LARGEST_YAML:
        raise ValueError(f"{file} is over the limit of {_LARGEST_YAML:,} bytes. Split it.")
    text = read_text(file) if file.read_bytes().strip() else ""
    try:
        _require_small(file, [yaml.compose(text, yaml.SafeLoader)], _DEEPEST_YAML)
        values = yaml.safe_load(text)
    except RecursionError:
        raise ValueError(
            f"{file} is nested over the limit of {_DEEPEST_YAML} levels, or refers to itself. "
            "Write each line as `name: [value, value]`."
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise ValueError(f"{file} must hold one `name: value` on each line.")
    return values or {}


def _require_small(file: Path, level: list[yaml.Node], depth: int) -> None:
    """Level by level, and before any value is built, as aliases can make a small file endless."""
    lists = [node.value for node in level if isinstance(node, yaml.SequenceNode)]
    mappings = [node.value for node in level if isinstance(node, yaml.MappingNode)]
    if sum(map(len, lists + mappings)) > _LARGEST_YAML:
        raise ValueError(f"{file} is over the limit of {_LARGEST_YAML:,} values. Split it.")
    if depth:
        _require_small(file, [*chain(*lists), *chain(*chain(*mappings))], depth - 1)
    elif lists or mappings:
        raise RecursionError


def copy_to(folder: Path) -> list[Path]:
    """Copy the notebooks, replications and presets out. An edited file is never replaced."""
    sources = [*map(find, EVERY_NOTEBOOK), *sorted(FOLDER.glob("presets/*/*.yaml"))]
    targets = {source: folder / source.relative_to(FOLDER) for source in sources}
    for source in sorted(REPLICATIONS.rglob("*.py")):
        targets[source] = folder / source.relative_to(REPLICATIONS.parent)
    for source, target in targets.items():
        if target.exists() and target.read_bytes() != source.read_bytes():
            raise ValueError(f"{target} exists and differs. Move it, or choose another folder.")
    for source, target in targets.items():
        if not target.exists():
            with replacing(target) as temporary:
                temporary.write_bytes(source.read_bytes())
    return list(targets.values())


def assignments(source: str) -> dict[str, tuple[str, str]]:
    """Each parameter's value and help comment, as written, also if a formatter wrapped the line."""
    source = re.sub(r"= \(\n +(.*)\n\)$", r"= \1", source, flags=re.MULTILINE)  # One long value.
    source = re.sub(r",?\n(?=[])}])|(?<=[\[({])\n +", "", source)  # Inside the brackets.
    source = re.sub(r",\n +", ", ", source)  # Between the items.
    found = re.findall(r"^(\w+)(?::[^=\n]+)? *= *(.*?)(?:  # (.*))?$", source, re.MULTILINE)
    return {name: (value, meaning) for name, value, meaning in found}


@lru_cache(maxsize=1024)
def assigned(cell: str) -> list[str]:
    """The names that its plain assignments set."""
    try:
        statements = [s for s in ast.parse(cell).body if isinstance(s, ast.Assign | ast.AnnAssign)]
    except SyntaxError:
        return []
    names = (node for s in statements for node in ast.walk(s) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


@lru_cache(maxsize=1024)
def bound(cell: str) -> set[str]:
    """The globals that it sets in any way: also by a loop, a definition or an import."""
    return {symbol.get_name() for symbol in _symbols(cell) if symbol.is_local()}


def used(cell: str) -> set[str]:
    """The names that it reads, also inside a lambda."""
    nodes = ast.walk(ast.parse(cell)) if assigned(cell) else ()
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _symbols(cell: str) -> list[symtable.Symbol]:
    try:
        plain = re.sub(r"^[%!].*", "", cell, flags=re.MULTILINE)  # Without IPython's magics.
        return symtable.symtable(plain, "<cell>", "exec").get_symbols()
    except SyntaxError:
        return []
