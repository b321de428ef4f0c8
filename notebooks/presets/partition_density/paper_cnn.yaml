# The first paper's CNN on CIFAR-10, for a GPU. The budget is that of the second paper's ResNet.
estimate: true
experiments: [batch_norm, weight_decay]
repeats: 3
dataset: cifar10
standardise: true
model: cnn5
depth: 0
lr: 0.001
steps: 500000
batch_size: 256
loss: cross_entropy
n_examples: 50000
n_checkpoints: 50
trough_at: 0.00006
peak_at: 0.02
n_points: 2000
radius: 0.01
epsilon: 0.06
attack_steps: 10
attack_step_size: 0.0156
decays: [0.01, 0.1, 1.0]
