"""The shipped notebooks and their presets."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from analysis import checks
from analysis.files import SHIPPED

FOLDER = SHIPPED / "notebooks"
NOTEBOOKS = [
    "geometry_bias",
    "partition_density",
    "guidance",
    "feature_interaction",
    "gradient_directions",
]


def find(name_or_path: str) -> Path:
    """A shipped notebook by name, or any notebook by path."""
    path = Path(name_or_path).expanduser()
    if path.suffix == ".ipynb" and path.is_file():
        return path
    name = name_or_path.removesuffix(".ipynb")
    if name not in NOTEBOOKS:
        message = checks.unknown("notebook", name_or_path, NOTEBOOKS)
        raise ValueError(f"{message} Or give the path of an existing .ipynb file.")
    return FOLDER / f"{name}.ipynb"


def preset(notebook: Path, name: str, original: str) -> dict[str, Any]:
    """A preset's values: from beside the notebook, or else those of the shipped `original`."""
    folders = [FOLDER / "presets" / original, notebook.parent / "presets" / original]
    folders.append(notebook.parent / "presets" / notebook.stem)
    files = {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}
    file = files[checks.one_of(f"{notebook.stem} preset", name, files)]
    try:
        values = yaml.safe_load(file.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{file} must hold one `name: value` on each line.")
    return values


def copy_to(folder: Path) -> list[Path]:
    """Copy the notebooks and presets out for editing. A file that was edited is never replaced."""
    sources = [*map(find, NOTEBOOKS), *sorted(FOLDER.glob("presets/*/*.yaml"))]
    targets = {source: folder / source.relative_to(FOLDER) for source in sources}
    for source, target in targets.items():
        if target.exists() and target.read_bytes() != source.read_bytes():
            raise ValueError(f"{target} exists and differs. Move it, or choose another folder.")
    for source, target in targets.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    return list(targets.values())
