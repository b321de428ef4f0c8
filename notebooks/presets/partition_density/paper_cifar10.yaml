# The second paper's ResNet-18 on CIFAR-10, for a GPU. For its CNN, add -p model cnn5.
estimate: true
experiments: [phases, train_test, random_points, layers, robustness, batch_norm]
repeats: 3
dataset: cifar10
standardise: true
model: preact_resnet18
width: null
depth: null
optimizer: adam
lr: 0.001
steps: 500000
batch_size: 256
weight_decay: 0
loss: cross_entropy
n_examples: 50000
n_checkpoints: 50
trough_at: 0.00006
peak_at: 0.02
n_points: 1000
radius: 0.005
small_radius: 0.005
directions: 20
epsilon: 0.06
attack_steps: 10
attack_step_size: 0.0156
