"""What was loaded, in a form that can be checked at a glance."""

import base64
import io
from collections import Counter
from html import escape
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from analysis.data.request import listed
from analysis.probing import UNSCORED

_SIDE = 64  # Pixels of a thumbnail.


def text(data: Any) -> str:
    rows = _facts(data)
    if len(data.shape) == 1:
        rows += [("Example", f"{_spelt(data, x)} → {label}") for x, label in _examples(data, 3)]
    return "\n".join([data.name, *(f"  {topic:<9}{fact}" for topic, fact in rows)])


def html(data: Any) -> str:
    rows = [(topic, escape(fact)) for topic, fact in _facts(data)]
    if len(data.shape) == 1:
        lines = (escape(f"{_spelt(data, x)} → {label}") for x, label in _examples(data, 3))
        rows.append(("Examples", "<br>".join(lines)))
    else:
        rows.append(("Examples", "".join(_figure(*example) for example in _examples(data, 8))))
    style = 'style="text-align:left;vertical-align:top"'
    body = "".join(
        f"<tr><th {style}>{topic}</th><td {style}>{cell}</td></tr>" for topic, cell in rows
    )
    return f"<b>{escape(data.name)}</b><table>{body}</table>"


def _facts(data: Any) -> list[tuple[str, str]]:
    kind = "texts" if data.vocabulary else ["rows", "series", "images"][min(len(data.shape), 3) - 1]
    task = "Regression" if data.targets else "Classification"
    n_train = 0 if data.train is data.test else len(data.train)
    facts = [
        ("Task", f"{task} from {kind} of shape {data.shape}"),
        ("Splits", f"{n_train:,} for training, {len(data.test):,} for testing"),
    ]
    columns = data.train.y.reshape(len(data.train), -1).T
    for name, y in zip((data.targets or [])[:10], columns, strict=False):
        spread = f"mean {y.mean():.4g}, from {y.min():.4g} to {y.max():.4g}"
        facts.append(("Target", f"{name}: {spread} in training"))
    for names, y in zip(_class_lists(data), columns, strict=False):
        counts = y[y != UNSCORED].bincount(minlength=len(names)).tolist()
        each = listed((f"{name} ({n:,})" for name, n in zip(names, counts, strict=False)), 12, str)
        facts.append(("Classes", f"{len(names):,}, with their training examples: {each}"))
    if data.columns:
        widths = Counter(name.partition(" = ")[0] for name in data.columns)
        used = (name + f" ({n} categories)" * (n > 1) for name, n in widths.items())
        facts.append(("Columns", listed(used, 30, str)))
    if data.vocabulary:
        facts.append(("Tokens", f"{len(data.vocabulary):,} different ones"))
    return facts + [("Note", note) for note in data.notes]


def _class_lists(data: Any) -> list[list[Any]]:
    return [] if data.targets else data.classes if data.train.y.ndim > 1 else [data.classes]


def _examples(data: Any, count: int) -> list[tuple[torch.Tensor, str]]:
    some, found = data.train.sample(count, seed=0), []
    for x, y in zip(some.x.cpu(), some.y.reshape(len(some), -1).tolist(), strict=True):
        names = [
            "?" if i == UNSCORED else names[i]
            for names, i in zip(_class_lists(data), y, strict=False)
        ]
        found.append((x, listed(names or [f"{value:.4g}" for value in y], 4, str)))
    return found


def _spelt(data: Any, x: torch.Tensor) -> str:
    if data.vocabulary:
        tokens = [data.vocabulary[i] for i in x.tolist() if i != data.padding]
        return " ".join(" ".join(tokens[:20]).split()) + " …" * (len(tokens) > 20)
    pairs = zip(data.columns or [""] * len(x), x.tolist(), strict=False)
    # Of a column of categories, only the one that applies.
    shown = (
        n if " = " in n else f"{n[:24]}{'…' * (len(n) > 24)} {v:.5g}".strip()
        for n, v in pairs
        if " = " not in n or v > 0
    )
    return listed(shown, 6, str)


def _figure(x: torch.Tensor, label: str) -> str:
    """An image at full contrast, or the first channels of a series as lines."""
    values = x.float().numpy(force=True)
    values = (values - values.min()) / (np.ptp(values) or 1)
    if x.ndim == 2:
        image = Image.new("RGB", (2 * _SIDE, _SIDE), "white")
        for channel, colour in zip(values, ["steelblue", "darkorange", "green"], strict=False):
            points = np.column_stack([np.linspace(0, 2, len(channel)), 1 - channel]) * (_SIDE - 1)
            ImageDraw.Draw(image).line(points.ravel().tolist(), colour)
    else:
        pixels = values.transpose(1, 2, 0) if len(values) == 3 else values[0]
        image = Image.fromarray((255 * pixels).round().astype(np.uint8))
        size = [max(1, side * _SIDE // max(image.size)) for side in image.size]
        image = image.resize((size[0], size[1]), Image.Resampling.BOX)
    image.save(file := io.BytesIO(), "png")
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return (
        '<span style="display:inline-block;margin:0 8px 4px 0;text-align:center">'
        f'<img src="{source}" alt="{escape(label)}"><br>{escape(label)}</span>'
    )
