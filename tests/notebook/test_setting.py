import numpy as np

from analysis.notebook import model_files
from analysis.notebook.setting import Setting
from analysis.resume.reading import Shared
from analysis.resume.store import Store

SOURCE = "from torch import nn\nmake = lambda: nn.Sequential(nn.Linear(10, {0}), nn.Linear({0}, 2))"


@Shared
def hidden_units(p, name):
    return len(next(p.build(name).parameters()))


def test_a_step_that_is_handed_a_models_name_notices_an_edit_to_its_file(tmp_path):
    np.savez(tmp_path / "table.npz", x=np.eye(10), y=np.arange(10) % 2)
    values = {"dataset": str(tmp_path / "table.npz"), "model": "mlp", "device": "cpu"}
    values |= {"image_size": "auto", "text_length": 8, "series": False, "missing": "refuse"}
    values |= dict.fromkeys(["labels", "task", "drop", "tokenizer", "weights"])
    store = Store()
    for width in (3, 40):
        (tmp_path / "rival.py").write_text(SOURCE.format(width))
        model_files.forget_edited()
        assert hidden_units(Setting(values, store, {}, ()), f"{tmp_path}/rival.py:make") == width
