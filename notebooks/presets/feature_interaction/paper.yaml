# The paper's 10k ensemble on CIFAR-10, for a GPU.
# The 100 epochs, the momentum and the schedule are our choices.
estimate: true
experiments: all
repeats: 3
dataset: cifar10
model: resnet18
depth: 0
width: 512
lr: 0.1
steps: 10000
n_examples: 10000
subsets: pooled
corr_percentile: 90
small_members: 6
small_examples: 10000
small_steps: 10000
small_width: 512
