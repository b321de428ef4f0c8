"""Put into the wheel each notebook that has a smoke preset, and no user's notebook beside them."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Notebooks(BuildHookInterface):
    def initialize(self, version, build_data):
        for preset in Path(self.root).glob("notebooks/presets/*/smoke.yaml"):
            notebook = f"notebooks/{preset.parent.name}.ipynb"
            if Path(self.root, notebook).is_file():
                build_data["force_include"][notebook] = f"analysis/shipped/{notebook}"
