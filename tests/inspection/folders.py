"""Models that are trained the usual way, through torchvision's ImageFolder and a plain loop."""

import random

import torch
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

NORMALISATIONS = {
    "raw": ([0.0], [1.0]),
    "half": ([0.5], [0.5]),
    "imagenet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "standardised": None,
}
NAMINGS = {
    "words": lambda n: random.sample(
        ["ant", "Bee", "cow", "doe", "Elk", "fox", "gnu", "hen", "ibis", "Jay", "kiwi", "lynx"], n
    ),
    "from 0": lambda n: [str(i) for i in range(n)],
    "from 1": lambda n: [str(i + 1) for i in range(n)],
    "prefixed": lambda n: [f"class_{i + 5}" for i in range(n)],
}


def patterns(n, n_classes, size, contrast=0.06):
    """Noisy RGB images of a blurred pattern for each class, with their classes."""
    coarse = 0.5 + contrast * torch.randn(n_classes, 3, 4, 4)
    y, means = torch.arange(n) % n_classes, nn.functional.interpolate(coarse, size, mode="bilinear")
    noise = 0.1 * torch.randn(n, 3, *size) + 0.05 * torch.randn(n, 3, 1, 1)
    return (means[y] + noise).clamp(0, 1), y


def save(root, x, y, names):
    for i, (image, label) in enumerate(zip(x, y, strict=True)):
        (folder := root / names[label]).mkdir(parents=True, exist_ok=True)
        transforms.functional.to_pil_image(image).save(folder / f"{i}.png")


def save_splits(root, x, y, names, n_train):
    save(root / "train", x[:n_train], y[:n_train], names)
    save(root / "test", x[n_train:], y[n_train:], names)


def read(folder, steps=(), order=None):
    """All of it through ImageFolder. `order` gives the classes other numbers."""
    examples = ImageFolder(folder, transforms.Compose([*steps, transforms.ToTensor()]))
    x, y = torch.stack([image for image, _ in examples]), torch.tensor(examples.targets)
    return x, y if order is None else torch.tensor(order)[y]


def network(kind, shape, n_classes):
    conv = [
        nn.Conv2d(shape[0], 8, 3, 2),
        *([nn.BatchNorm2d(8)] if kind == "norm" else []),
        nn.ReLU(),
    ]
    trunk = {"mlp": [], "pooled": [*conv, nn.AdaptiveAvgPool2d(3)]}.get(kind, conv)
    model = nn.Sequential(
        *trunk, nn.Flatten(), nn.LazyLinear(24), nn.ReLU(), nn.Linear(24, n_classes)
    )
    model(torch.zeros(2, *shape))
    return model


def fitted(model, x, y, steps=250):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        rows = torch.randint(len(x), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval()


def trained_on(root, kind, normalisation, steps=(), order=None, n_steps=250):
    """A model, and its accuracy on the test folder by a plain loop."""
    (x, y), (test_x, test_y) = (read(root / split, steps, order) for split in ("train", "test"))
    own = x.mean((0, 2, 3)), x.std((0, 2, 3))
    normalise = transforms.Normalize(*(NORMALISATIONS.get(normalisation, normalisation) or own))
    model = fitted(network(kind, x.shape[1:], int(y.max()) + 1), normalise(x), y, n_steps)
    return model, (model(normalise(test_x)).argmax(1) == test_y).double().mean().item()
