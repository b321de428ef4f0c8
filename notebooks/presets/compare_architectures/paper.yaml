# No paper has this protocol. These are the sizes of the five, on CIFAR-10, for a GPU.
estimate: true
experiments: all
repeats: 5
dataset: cifar10
model: wide_fcn
rivals: [resnet18, vit]
lr: 0.001
steps: 10000
batch_size: 128
n_examples: 50000
n_test: 10000
n_points: 1000
n_models: 4000
k: 100
