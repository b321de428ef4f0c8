import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = ["geometry", "partition", "guidance", "features", "gradients"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_examples_run_and_print(tmp_path, monkeypatch, capsys, page):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)), {})
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed)
    assert "nan" not in printed
