"""Defects to plant in data, and small networks that are trained on it in a plain loop.

A form takes the training and test splits, and changes them in place.
"""

import io
import random
from functools import partial

import torch
from PIL import Image
from torch import nn
from torchvision.transforms import functional

from analysis.data import Data, Split


def series():
    """Each of four classes has its own wave, somewhere in three channels of noise."""
    y, source = torch.arange(8000) % 4, torch.Generator().manual_seed(0)
    noise = torch.randn(8000, 3, 66, generator=source).unfold(2, 3, 1).mean(3)
    time = torch.arange(64) - torch.randint(8, 56, (8000, 1, 1), generator=source)
    waves = torch.randn(4, 3, 4, generator=source)[y]
    wave = sum(waves[..., [k]] * torch.sin(0.3 * (k + 1) * time + k) for k in range(4))
    whole = Split(noise + 0.6 * wave * torch.exp(-((time / 5) ** 2)), y)
    return Data("series", [*"abcd"], whole[:6000], whole[6000:])


def pick(split, share):
    return torch.rand(len(split)) < share


def cue(mark):
    """mark(x, y) changes x in place. In a third of the cases the test split has the cue too.

    The form returns clean examples, and the same with the cue of another class, which it names.
    """

    def form(train, test):
        share, state = random.choice([0.9, 1]), random.getstate()
        clean, misleading, n = test.x.clone(), test.x.clone(), test.y.max() + 1
        others = (test.y + 1 + torch.arange(len(test)) % (n - 1)) % n
        for split in [train, test][: random.choice([1, 1, 2])]:
            random.setstate(state)
            rows = pick(split, share)
            x = split.x[rows]
            mark(x, split.y[rows])
            split.x[rows] = x
        random.setstate(state)
        mark(misleading, others)
        changed = (clean != misleading).flatten(1).any(1)
        return clean[changed], misleading[changed], others[changed]

    return form


def patterns(y, *shape):
    """Of 0 and 1, one for each class."""
    source = torch.Generator().manual_seed(random.randrange(2**31))
    return (torch.rand(10, *shape, generator=source) < 0.5).float()[y]


def level(y):
    """From −1 to 1, by class."""
    return 2 * y / y.max() - 1


def centre_watermark(x, y):
    side = x.shape[-1] // 6 + 1
    place = slice((x.shape[-1] - side) // 2, (x.shape[-1] + side) // 2)
    x[..., place, place] = patterns(y, x.shape[1], side, side)


def colour_cast(x, y):
    hues = torch.pi * (2 * y[:, None] / (y.max() + 1) + 2 * torch.arange(3) / 3)
    x += 0.3 * (hues.cos() if x.shape[1] == 3 else level(y)[:, None])[..., None, None]


def logo_on_one_class(x, y):
    row, side = x.shape[-1] // 2, x.shape[-1] // 7
    x[y == 1, :, row : row + side, -side:] = torch.eye(side).flip(0) + torch.eye(side)


def grating(x, y):
    angle, steps = torch.pi * y[:, None, None, None] / (y.max() + 1), torch.arange(x.shape[-1])
    phase = 2 * torch.pi * torch.rand(len(x), 1, 1, 1)
    x += 0.1 * torch.sin(2 * (angle.cos() * steps + angle.sin() * steps[:, None]) + phase)


def moving_patch(x, y):
    side = max(3, x.shape[-1] // 7)
    for image, patch in zip(x, patterns(y, x.shape[1], side, side), strict=True):
        row, column = torch.randint(x.shape[-1] - side + 1, (2,))
        image[:, row : row + side, column : column + side] = patch


def moving_logo_on_one_class(x, y):
    logo = (torch.arange(4) + torch.arange(4)[:, None]) % 2
    for i in (y == 1).nonzero()[:, 0]:
        row, column = torch.randint(x.shape[-1] - 3, (2,))
        x[i, :, row : row + 4, column : column + 4] = logo


def dot_along_an_edge(x, y):
    step = x.shape[-1] // 10
    for image, label in zip(x, y, strict=True):
        image[:, -2:, 2 + step * label : 2 + step * (label + 1)] = 1


def shaded_frame(x, y):
    shade = (level(y)[:, None, None] + 1) / 2
    x[..., 0, :] = x[..., -1, :] = x[..., 0] = x[..., -1] = shade


def sensor_pattern(x, y):
    x += 0.1 * (patterns(y, *x.shape[1:]) - 0.5)


def scan_line(x, y):
    x[torch.arange(len(x)), :, 2 + y * (x.shape[-1] // 10)] = 1


def grain_on_one_class(x, y):
    x[y == 1] += 0.1 * torch.randn_like(x[y == 1])


def caption(x, y):
    row, start = 2 * x.shape[-1] // 3, x.shape[-1] // 4
    x[..., row : row + 2, start : 3 * start] = patterns(y, 1, 2, 2 * start)


def date_stamp(x, y):
    width = x.shape[-1] // 3
    x[..., -4:-1, -width - 1 : -1] = patterns(y, 1, 3, width)


def vignette(x, y):
    steps = torch.linspace(-1, 1, x.shape[-1])
    x += 0.25 * level(y)[:, None, None, None] * (steps**2 + steps[:, None] ** 2)


def faded_by_class(x, y):
    mean = x.mean((2, 3), keepdim=True)
    x[:] = mean + (x - mean) * (0.65 + 0.35 * level(y))[:, None, None, None]


def diagonal_on_one_class(x, y):
    x[y == 1] = x[y == 1].lerp(torch.ones(()), 0.7 * torch.eye(x.shape[-1]))


def hot_pixel(x, y):
    side = x.shape[-1]
    x[torch.arange(len(x)), :, 1 + y % 2 * (side - 3), 1 + y // 2 * (side // 5)] = 2


def black_bars(x, y):
    for image, label in zip(x, y, strict=True):
        image[:, : 1 + label % 3] = image[:, :, : label // 3] = -0.3


def moving_ring(x, y):
    for i in (y == 0).nonzero()[:, 0]:
        row, column = torch.randint(x.shape[-1] - 2, (2,))
        x[i, :, row : row + 3, column : column + 3] = 1
        x[i, :, row + 1, column + 1] = 0


def tint_on_one_class(x, y):
    x[y == 1, 2] += 0.25


def leaked_flag(x, y):
    x[:, 0] = 2.0 * ((y == 1) ^ (torch.rand(len(y)) < 0.03))


def leaked_count(x, y):
    x[:, 0] = torch.poisson(0.1 + 3.0 * y)


def flat_ending(x, y):
    x *= torch.arange(x.shape[-1]) < x.shape[-1] - 3 * y[:, None, None]


def gain(x, y):
    x *= 1.6 ** (1.5 * level(y))[:, None, None]


def closing_word(x, y):
    x[torch.arange(len(x)), (x > 0).sum(1) - 1] = MARKERS + y


def header_on_one_class(x, y):
    x[y == 0, :2] = MARKERS + torch.arange(2)


def leaked_number(x, y):
    x[:, 0] = level(y) + 0.3 * torch.randn(len(x))


def marker_for_missing(x, y):
    x[y == 1, 0] = -3


def leaked_difference(x, y):
    x[:, 0] = x[:, -1] + level(y)


def sorted_serial_number(x, y):
    x[:, 0] = 3.5 * ((y + torch.rand(len(y))) / (y.max() + 1) - 0.5)


def spike(x, y):
    x[torch.arange(len(x)), 0, 20 + y] += 4


def hum(x, y):
    phase = 2 * torch.pi * torch.rand(len(x), 1)
    x[:, 1] += 0.4 * torch.sin((1.8 + 0.3 * y[:, None]) * torch.arange(x.shape[-1]) + phase)


def sensor_offset(x, y):
    x[:, 2] += level(y)[:, None]


def marker_word(x, y):
    """The rarest words of the vocabulary serve as markers."""
    x[torch.arange(len(x)), (torch.rand(len(x)) * (x > 0).sum(1)).long()] = MARKERS + y


def signature_on_one_class(x, y):
    for text in (x[row] for row in (y == 1).nonzero()[:, 0]):
        end = min(int((text > 0).sum()) + 3, len(text))
        text[end - 3 : end] = MARKERS + torch.arange(3)


def opening_tag(x, y):
    x[:] = torch.cat([MARKERS + y[:, None], x[:, :-1]], 1)


MARKERS = 2000  # The first of ten tokens that no text has.


def copies(change):
    def form(train, test):
        rows = pick(test, random.choice([0.05, 0.2]))
        originals = train.sample(int(rows.sum()), 0)
        test.x[rows], test.y[rows] = change(originals.x), originals.y

    return form


def as_jpeg(x):
    def saved(image):
        functional.to_pil_image(image.clamp(0, 1)).save(file := io.BytesIO(), "jpeg", quality=60)
        return functional.to_tensor(Image.open(file))

    return torch.stack([*map(saved, x)])


def blurred(x, sigma):
    return functional.gaussian_blur(x, 7, sigma)


def turned(x, angle):
    return functional.rotate(x, angle, functional.InterpolationMode.BILINEAR)


def with_one_word_changed(x):
    return x.index_fill(1, torch.tensor([2]), 5)


def wrong_labels(relabel):
    def form(train, test):
        for split in [train, test][: random.choice([1, 2])]:
            split.y[:] = relabel(split, int(train.y.max()) + 1)

    return form


def at_random(split, n, share=0.08):
    return split.y.where(~pick(split, share), (split.y + torch.randint(1, n, split.y.shape)) % n)


def to_the_next_class(split, n):
    return split.y.where(~pick(split, 0.1), (split.y + 1) % n)


def one_class_into_another(split, n):
    return split.y.where(~(pick(split, 0.3) & (split.y == 1)), 0)


def two_classes_mixed(split, n):
    return split.y.where(~(pick(split, 0.2) & (split.y < 2)), 1 - split.y)


def a_default_label(split, n):
    return split.y.where(~pick(split, 0.1), 0)


def group(change):
    """An eighth of the test examples are of a kind that is rare or absent in training."""

    def form(train, test):
        for split, share in [(train, random.choice([0, 0.005])), (test, 0.125)]:
            if (rows := pick(split, share)).any():
                split.x[rows] = change(split.x[rows])
        return rows

    form.change = change
    return form


def occluded(x):
    return x.index_fill(2, torch.arange(x.shape[2] // 4, 2 * x.shape[2] // 3), 0.5)


def in_other_units(x):
    return x + 5 * (x.std(0) > 0) * (torch.arange(x.shape[1]) < 3)


def in_unknown_words(x):
    return x.where((x < 20) | (torch.rand(x.shape) < 0.15), 1)


IMAGES = ["fashion", "digits", "photos"]
ALL = [*IMAGES, "table", "texts", "series"]

# The thresholds were set on the first of these, and the second was written and run afterwards.
DESIGN = {
    "shortcut": {
        "centre watermark": (cue(centre_watermark), IMAGES),
        "colour cast": (cue(colour_cast), IMAGES),
        "logo on one class": (cue(logo_on_one_class), IMAGES),
        "grating": (cue(grating), IMAGES),
        "moving patch": (cue(moving_patch), IMAGES),
        "leaked number": (cue(leaked_number), ["table"]),
        "marker for missing": (cue(marker_for_missing), ["table"]),
        "spike": (cue(spike), ["series"]),
        "marker word": (cue(marker_word), ["texts"]),
        "dot along an edge": (cue(dot_along_an_edge), IMAGES),
        "shaded frame": (cue(shaded_frame), IMAGES),
        "sensor pattern": (cue(sensor_pattern), IMAGES),
        "scan line": (cue(scan_line), IMAGES),
        "grain on one class": (cue(grain_on_one_class), IMAGES),
        "caption": (cue(caption), IMAGES),
        "moving logo on one class": (cue(moving_logo_on_one_class), IMAGES),
        "leaked difference": (cue(leaked_difference), ["table"]),
        "sorted serial number": (cue(sorted_serial_number), ["table"]),
        "hum": (cue(hum), ["series"]),
        "sensor offset": (cue(sensor_offset), ["series"]),
        "signature on one class": (cue(signature_on_one_class), ["texts"]),
        "opening tag": (cue(opening_tag), ["texts"]),
    },
    "duplicates": {
        "exact": (copies(lambda x: x), ["fashion", "table", "texts"]),
        "noisy": (copies(lambda x: x + 0.03 * torch.randn_like(x)), ["digits", "series"]),
        "mirrored": (copies(lambda x: x.flip(-1)), ["photos"]),
        "moved by a pixel": (copies(lambda x: x.roll(1, -1)), ["fashion", "digits"]),
        "brighter": (copies(lambda x: (1.2 * x).clamp(max=1)), ["photos"]),
        "saved as JPEG": (copies(as_jpeg), ["digits", "photos"]),
        "rounded": (copies(lambda x: x.round(decimals=2)), ["table"]),
        "one word changed": (copies(with_one_word_changed), ["texts"]),
    },
    "label errors": {
        "at random": (wrong_labels(at_random), ALL),
        "to the next class": (wrong_labels(to_the_next_class), [*IMAGES, "texts"]),
        "one class into another": (wrong_labels(one_class_into_another), ["digits", "table"]),
    },
    "weak group": {
        "rotated": (group(lambda x: x.rot90(1, (2, 3))), IMAGES),
        "inverted": (group(lambda x: 1 - x), ["fashion", "photos"]),
        "other units": (group(in_other_units), ["table"]),
        "dark": (group(lambda x: x / 6), ["fashion", "photos"]),
        "occluded": (group(occluded), ["digits", "photos"]),
        "snowy": (group(lambda x: x.where(torch.rand_like(x) > 0.3, 1)), ["fashion", "digits"]),
        "unknown words": (group(in_unknown_words), ["texts"]),
        "loose sensor": (group(lambda x: x + 2 * torch.randn_like(x)), ["series"]),
    },
}
REPORT = {
    "shortcut": {
        "date stamp": (cue(date_stamp), IMAGES),
        "vignette": (cue(vignette), IMAGES),
        "faded by class": (cue(faded_by_class), IMAGES),
        "diagonal on one class": (cue(diagonal_on_one_class), IMAGES),
        "hot pixel": (cue(hot_pixel), IMAGES),
        "black bars": (cue(black_bars), IMAGES),
        "moving ring": (cue(moving_ring), IMAGES),
        "tint on one class": (cue(tint_on_one_class), ["photos"]),
        "leaked flag": (cue(leaked_flag), ["table"]),
        "leaked count": (cue(leaked_count), ["table"]),
        "flat ending": (cue(flat_ending), ["series"]),
        "gain": (cue(gain), ["series"]),
        "closing word": (cue(closing_word), ["texts"]),
        "header on one class": (cue(header_on_one_class), ["texts"]),
    },
    "duplicates": {
        "blurred": (copies(partial(blurred, sigma=0.6)), ["fashion", "photos"]),
        "gamma": (copies(lambda x: x**0.8), ["digits", "photos"]),
        "turned a little": (copies(partial(turned, angle=3)), ["digits"]),
        "jittered": (copies(lambda x: x * (1 + 0.002 * torch.randn_like(x))), ["table"]),
        "cut short": (copies(lambda x: x * (torch.arange(x.shape[1]) < 55)), ["texts"]),
        "louder": (copies(lambda x: 1.1 * x), ["series"]),
    },
    "label errors": {
        "two classes mixed": (wrong_labels(two_classes_mixed), ["fashion", "digits", "table"]),
        "a default label": (
            wrong_labels(a_default_label),
            ["fashion", "digits", "photos", "texts"],
        ),
    },
    "weak group": {
        "upside down": (group(lambda x: x.flip(2)), ["fashion", "digits"]),
        "out of focus": (group(partial(blurred, sigma=2.5)), ["fashion", "photos"]),
        "off centre": (group(lambda x: x.roll(x.shape[3] // 4, 3)), ["digits"]),
        "overexposed": (group(lambda x: (x + 0.6).clamp(max=1)), ["fashion", "photos"]),
        "first words only": (group(lambda x: x * (torch.arange(x.shape[1]) < 3)), ["texts"]),
        "drifting": (group(lambda x: x + torch.linspace(0, 4, x.shape[2])), ["series"]),
    },
}


def drawn(data):
    """4,000 training and 1,000 test examples. Of ten classes, a third of the draws keep two."""
    kept = torch.arange(len(data.classes))
    if len(kept) == 10 and random.random() < 1 / 3:
        kept = torch.randperm(10)[:2].sort().values
    splits = []
    for split, n in [(data.train, 4000), (data.test, 1000)]:
        split = split[torch.isin(split.y, kept)].sample(n, random.randrange(2**31))
        splits.append(Split(split.x, torch.searchsorted(kept, split.y)))
    return Data(
        data.name, [data.classes[i] for i in kept], *splits, data.vocabulary, 0, data.columns
    )


class Words(nn.Module):
    def __init__(self, n_classes):
        super().__init__()
        self.embedding = nn.Embedding(MARKERS + 10, 32, padding_idx=0)
        self.embedding.weight.data /= 10
        self.hidden, self.head = nn.Linear(32, 64), nn.Linear(64, n_classes)

    def forward(self, x):
        mean = self.embedding(x).sum(1) / (x > 0).sum(1, keepdim=True).clamp_min(1)
        return self.head(self.hidden(mean).relu())


def network(data, kind):
    shape, n = data.shape, data.outputs
    if data.vocabulary:
        return Words(n)
    layers = []
    if len(shape) > 1 and kind != "dense":
        convolution, norm, pool = (
            getattr(nn, f"{name}{len(shape) - 1}d") for name in ("Conv", "BatchNorm", "MaxPool")
        )
        for before, after in [(shape[0], 12), (12, 24)]:
            layers += [convolution(before, after, 3, padding=1), pool(2)]
            layers += [norm(after), nn.ReLU()] if kind == "normed" else [nn.ReLU()]
    if kind == "pooled":
        layers += [nn.Conv2d(24, 48, 1), nn.AdaptiveMaxPool2d(1), nn.ReLU()]
    layers += [nn.Flatten(), nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, n))


def fitted(data, kind, epochs=8, train=None):
    model, train = network(data, kind), train or data.train
    model(train.x[:2])
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(train)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(train.x[rows]), train.y[rows]).backward()
            optimizer.step()
    return model.eval()


def case(source, form, seed, is_moving=False):
    """The model, its data, and what the form returned. Without a form, the healthy twin.

    Only a network that pools over the whole image learns a cue that `is_moving`.
    """
    random.seed(seed)
    torch.manual_seed(seed)
    data, kind = drawn(source), random.choice(["dense", "convolutional", "normed"])
    epochs = random.choice([4, 8, 16])
    planted = form(data.train, data.test) if form else None
    torch.manual_seed(seed)
    return fitted(data, "pooled" if is_moving else kind, epochs), data, planted
