"""Checkpoints as people and their libraries write them."""

import argparse
import collections
import copy
import functools
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, TensorDataset

from analysis.models import load_weights
from analysis.tracking import track_checkpoints
from analysis.tracking.huggingface import TrackerCallback

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(16) % 3


def network(wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(4, 8)), nn.ReLU(), nn.Linear(8, 3))


def loss_of(model):
    return pytest.approx(cross_entropy(model(X), Y).item(), rel=1e-5)


def losses(model, folder):
    result = track_checkpoints(model, folder, (X, Y), "performance")
    return result["performance"].train_loss.to_series().to_dict()


@pytest.mark.parametrize(
    ("name", "stored", "step"),
    [
        ("epoch=1-val_loss=0.37.ckpt", {"global_step": 100}, 100),
        ("step_7.pt", {"step": 0}, 0),
        ("resnet18_3.pt", {"iteration": 40}, 40),
        ("epoch=12-val_loss=0.37.ckpt", {}, 12),
        ("epoch=12-loss_step=0.37-v1.ckpt", {}, 12),
        ("weights.02-0.35.pt", {}, 2),
        ("model_300_acc91.pt", {}, 300),
        ("model_300_top1_76.5_f1=88.pt", {}, 300),
        ("ckpt_300_lr1e-3_loss_2.5e-04_seed_1.pt", {}, 300),
        ("step=5-epoch=9.ckpt", {}, 5),
        ("model.100.pt", {}, 100),
    ],
)
def test_the_stored_step_comes_first_and_a_score_is_none(tmp_path, name, stored, step):
    model = network()
    torch.save({"state_dict": model.state_dict(), **stored}, tmp_path / name)
    assert losses(network(), tmp_path) == {step: loss_of(model)}


def test_a_file_with_only_a_score_is_named_and_left_out(tmp_path):
    for name in ("step_1.pt", "best_0.91.pt"):
        torch.save(network().state_dict(), tmp_path / name)
    with pytest.warns(UserWarning, match=r"best_0\.91\.pt is left out"):
        assert [*losses(network(), tmp_path)] == [1]


@pytest.mark.filterwarnings("ignore:.*is left out")
@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["resnet18_5", "resnet18_40", "resnet18_best"], [5, 40]),
        (["net_5_bs64", "net_40_bs64"], [5, 40]),
        (["epoch1_iter5", "epoch2_iter40"], [5, 40]),
        (["in1k_500", "in1k_2k"], [500, 2000]),
    ],
)
def test_a_number_that_all_names_share_is_no_step(tmp_path, names, steps):
    for name in names:
        torch.save(network().state_dict(), tmp_path / f"{name}.pt")
    assert [*losses(network(), tmp_path)] == steps


def test_names_with_two_numbers_that_change_are_refused(tmp_path):
    for name in ("net_100_91.pt", "net_200_88.pt"):
        torch.save(network().state_dict(), tmp_path / name)
    with pytest.raises(ValueError, match="could be its step"):
        losses(network(), tmp_path)


def test_a_network_and_its_average_in_one_state_are_refused(tmp_path):
    other = nn.Sequential(nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 1))
    pair = nn.ModuleDict({"critic": other, "net": network()})
    torch.save(pair.state_dict(), tmp_path / "step_1.pt")
    assert losses(network(), tmp_path) == {1: loss_of(pair.net)}
    pair["ema"] = network()
    torch.save(pair.state_dict(), tmp_path / "both.pt")
    with pytest.raises(ValueError, match=r"several sets of weights, \['ema.', 'net.'\]"):
        load_weights(network(), tmp_path / "both.pt")


def test_copies_count_once_and_two_runs_are_refused(tmp_path):
    saved = {"state_dict": network().state_dict(), "global_step": 8}
    for name in ("step=8.ckpt", "epoch=1-acc=0.5.ckpt", "last.ckpt"):
        torch.save(saved, tmp_path / name)
    assert [*losses(network(), tmp_path)] == [8]
    torch.save(saved | {"state_dict": network().state_dict()}, tmp_path / "step=8-v1.ckpt")
    with pytest.raises(ValueError, match="both of step 8"):
        losses(network(), tmp_path)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("saved_with", [nn.utils.weight_norm, parametrizations.weight_norm])
@pytest.mark.parametrize("read_with", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_either_kind_of_weight_norm(tmp_path, saved_with, read_with):
    saved, model = {step: network(saved_with) for step in (1, 2)}, network(read_with)
    for step, source in saved.items():
        torch.save(source.state_dict(), tmp_path / f"step_{step}.pt")
    before = loss_of(model)
    assert losses(model, tmp_path) == {step: loss_of(source) for step, source in saved.items()}
    assert cross_entropy(model(X), Y).item() == before


class Marker:
    """Unpickling it would make a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Options(dict):
    pass


class History(list):
    pass


def test_objects_beside_the_weights_are_neither_built_nor_called(tmp_path):
    source, model = network(), network()
    others = [argparse.Namespace(data=tmp_path), np.float64(0.5), np.arange(3), nn.GELU(), nn.Tanh]
    others += [collections.defaultdict(list, a=[1]), functools.partial(torch.optim.Adam, lr=1)]
    others += [Marker(tmp_path / "made"), collections.deque([1, 2], 5), {tmp_path: frozenset("a")}]
    others += [Options(a=Options(b=1), c=2), History([0.5]), np.random.default_rng(0), range(3)]
    torch.save({"model": source.state_dict(), "others": others}, tmp_path / "a.pt")
    allowed = set(torch.serialization.get_safe_globals())
    load_weights(model, tmp_path / "a.pt")
    assert torch.equal(model(X), source(X))
    assert not (tmp_path / "made").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_notes_among_the_tensors_are_skipped(tmp_path):
    torch.save((source := network()).state_dict() | {"step": 7, "name": "a"}, tmp_path / "a.pt")
    assert losses(network(), tmp_path) == {7: loss_of(source)}


def test_a_run_that_lightning_saved(tmp_path):
    lightning = pytest.importorskip("lightning")
    expected = {}

    class Module(lightning.LightningModule):
        def __init__(self, folder, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

        def training_step(self, batch):
            self.log("loss", loss := cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def on_train_epoch_end(self):
            expected[self.global_step] = loss_of(copy.deepcopy(self.net))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{epoch}-{loss:.2f}", save_top_k=-1, save_last=True
    )
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, callbacks=[saving])
    options = lightning.fabric.utilities.AttributeDict(out=tmp_path)
    trainer.fit(Module(tmp_path, options), DataLoader(TensorDataset(X, Y), 4))
    assert [*expected] == [4, 8, 12]
    assert losses(network(), tmp_path) == expected


@pytest.mark.filterwarnings("error")
def test_folders_in_the_layout_of_hugging_faces_trainer(tmp_path):
    saved = {"checkpoint-5": (5, network()), "best": (9, network()), ".": (12, network())}
    for name, (step, model) in saved.items():
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        for other in ("training_args.bin", "rng_state_0.pth", "optimizer.pt"):
            torch.save(argparse.Namespace(), folder / other)
        state = model.state_dict()
        shards = {f"model-{i}-of-4": dict([entry]) for i, entry in enumerate(state.items(), 1)}
        for stem, part in (shards if name == "best" else {"model": state}).items():
            save_file(part, folder / f"{stem}.safetensors")
    assert losses(network(), tmp_path) == {step: loss_of(model) for step, model in saved.values()}
    load_weights(model := network(), tmp_path / "best")
    assert torch.equal(model(X), saved["best"][1](X))


def test_a_folder_whose_tensors_transformers_has_renamed(tmp_path):
    def vit(depth):
        sizes = {"hidden_size": 12, "intermediate_size": 8, "image_size": 4, "patch_size": 2}
        config = transformers.ViTConfig(num_hidden_layers=depth, **sizes)
        return transformers.ViTForImageClassification(config)

    (source := vit(2)).save_pretrained(tmp_path)
    load_weights(model := vit(2), tmp_path)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    for depth, message in [(1, "which the model has not"), (3, "lacks")]:
        with pytest.raises(ValueError, match=message):
            load_weights(vit(depth), tmp_path)


TOKENS = torch.randint(20, (8, 5), generator=torch.Generator().manual_seed(0))


def bert(seed=0, labels=2):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=20, num_labels=labels, **sizes)
    return transformers.BertForSequenceClassification(config).eval()


@pytest.mark.parametrize("n_shards", [1, 2])
def test_bin_files_of_an_older_transformers(tmp_path, n_shards):
    source = bert(1)
    state = {n.replace("Norm.weight", "Norm.gamma"): t for n, t in source.state_dict().items()}
    entries = [*state.items(), ("bert.embeddings.position_ids", torch.arange(512)[None])]
    entries += [("bert.encoder.layer.0.attention.masked_bias", torch.tensor(-1e4))]
    for i in range(n_shards):
        name = f"pytorch_model-{i + 1}-of-2.bin" if n_shards > 1 else "pytorch_model.bin"
        torch.save(dict(entries[i::n_shards]), tmp_path / name)
    load_weights(model := bert(), tmp_path)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    head = ["classifier.weight", "classifier.bias"]
    assert {*load_weights(bert(labels=3), tmp_path, resized=head)} == {*head}


def test_shards_of_two_models_are_refused(tmp_path):
    for count in (1, 2):
        save_file(network().state_dict(), tmp_path / f"model-1-of-{count}.safetensors")
    with pytest.raises(ValueError, match="shards of several models"):
        load_weights(network(), tmp_path)


def adapted(**options):
    config = peft.LoraConfig(task_type="SEQ_CLS", **{"r": 2, "lora_alpha": 8} | options)
    return peft.get_peft_model(bert(), config)


def test_a_trainers_adapters_load_into_the_adapted_model_and_into_its_base(tmp_path):
    data, callback = (TOKENS, Y[:8] % 2), TrackerCallback(instruments="performance", steps=2)
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.1, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], **options)
    examples = [{"input_ids": x, "labels": y} for x, y in zip(*data, strict=True)]
    transformers.Trainer(adapted(), arguments, train_dataset=examples, callbacks=[callback]).train()
    start, *live = callback.result["performance"].train_loss.values
    assert abs(live[-1] - start) > 1e-3
    for model in (adapted(), bert()):
        found = track_checkpoints(model, tmp_path, data, ["performance", "partition"])
        assert found["performance"].train_loss.values == pytest.approx(live, rel=1e-5)
    for other in ({"lora_alpha": 1}, {"r": 3}, {"target_modules": ["query", "key", "value"]}):
        with pytest.raises(ValueError, match="does not fit the model"):
            load_weights(adapted(**other), tmp_path / "checkpoint-4")
