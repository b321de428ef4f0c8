"""Train example.safetensors: the zoo's `cnn` on the embedded data."""

from pathlib import Path

from safetensors.torch import save_file

from analysis import data, models, runtime, training

if __name__ == "__main__":
    images = data.load("fashion-mnist-14").standardised()
    with runtime.seeded(0):
        model = models.build("cnn", images.shape, images.outputs, device="cpu")
    training.train(model, images.train, steps=3000, lr=0.005, schedule="trapezoid")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(state, Path(__file__).with_name("example.safetensors"))
