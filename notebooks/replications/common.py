"""The parameters that every notebook has. A replication may give one another default."""

from analysis.notebook import Replication


def add_common_parameters(study: Replication) -> None:
    study.parameter(
        "dataset", "fashion-mnist-14", "Or mnist, cifar10, or a file or folder of your own."
    )
    study.parameter("seed", 0, "Every random draw derives from it.")

    study.parameter("weights", None, "A safetensors or state dict file from which `model` starts.")
    study.parameter(
        "input_scale", "auto", "What it was trained on: raw, standardised, or means and deviations."
    )

    study.parameter(
        "labels", None, "The label column of a table. None looks for label, class, target or y."
    )
    study.parameter("drop", None, "Columns of a table to leave out.")
    study.parameter(
        "missing", "refuse", "Or impute, which fills a table's gaps from its training split."
    )
    study.parameter("task", None, "classes or regression. None tells it from the labels.")
    study.parameter(
        "series", False, "Whether the examples are time series, of shape (channel, time)."
    )
    study.parameter(
        "image_size", "auto", "To which image files are scaled and cropped. auto keeps small ones."
    )
    study.parameter("text_length", 32, "Tokens kept of each text.")
    study.parameter(
        "tokenizer", None, "The tokenizer.json of a pretrained model. None splits texts into words."
    )

    study.parameter("device", "auto", "auto, cpu, cuda, cuda:1 or mps.")
    study.parameter("output_dir", "results", "Where the result is saved.")
