"""Keep moved modules importable under their earlier names."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "analysis.batch.catalogue": "analysis.catalogue",
    "analysis.batch.export": "analysis.report.export",
    "analysis.batch.redrawing": "analysis.report.saved",
    "analysis.batch.report": "analysis.report.page",
    "analysis.journal": "analysis.resume.checkpoints",
    "analysis.notebook.keeping": "analysis.resume.reading",
    "analysis.notebook.rules": "analysis.legacy.rules",
    "analysis.notebook.sources": "analysis.notebook.model_files",
    "analysis.notebook.study": "analysis.legacy.study",
    "analysis.notebook.subject": "analysis.notebook.setting",
    "analysis.tracking.samples": "analysis.probing.sampling",
}


class Moved(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
