import runpy

import numpy as np
import pytest
import torch

from analysis.cache import watching
from analysis.cache.steps import Shared
from analysis.cache.store import Store
from analysis.notebook.setting import Setting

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
        watching.refresh()
        assert hidden_units(Setting(values, store, {}, ()), f"{tmp_path}/rival.py:make") == width


READER = """
import torch
from torch import nn

def fresh():
    return nn.Sequential(nn.Embedding({rows}, 8), nn.Flatten(), nn.Linear(16, 2))

def pretrained():
    model = fresh()
    model.load_state_dict(torch.load({weights!r}))
    return model
"""


@pytest.mark.parametrize("rows", [5, 50])
@pytest.mark.parametrize("start", ["fresh", "pretrained", "weights"])
def test_a_trained_text_model_is_not_fed_numbers_of_other_words(tmp_path, start, rows):
    (tmp_path / "texts.csv").write_text("review,label\n" + "so good,a\nso bad,b\n" * 9)
    source = READER.format(rows=rows, weights=(weights := str(tmp_path / "weights.pt")))
    (tmp_path / "reader.py").write_text(source)
    torch.save(runpy.run_path(str(tmp_path / "reader.py"))["fresh"]().state_dict(), weights)
    model = f"{tmp_path}/reader.py:{'pretrained' if start == 'pretrained' else 'fresh'}"
    values = {"dataset": str(tmp_path / "texts.csv"), "model": model, "device": "cpu"}
    values |= {"image_size": "auto", "text_length": 8, "series": False, "missing": "refuse"}
    values |= dict.fromkeys(["labels", "task", "drop", "tokenizer"])
    p = Setting(
        values | {"weights": weights if start == "weights" else None}, Store(), {}, ["texts"]
    )
    if start == "fresh" or rows == len(p.loaded.vocabulary):
        p.check_model(model)
    else:
        with pytest.raises(ValueError, match=r"trained on 50 tokens.*own 5 words. Set `tokenizer`"):
            p.check_model(model)
