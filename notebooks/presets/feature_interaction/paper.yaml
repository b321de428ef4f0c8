# The paper's 20 ResNet-18s on CIFAR-10, for a GPU. The subsets and the 100 epochs are our reading.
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
small_members: 20
small_examples: 10000
small_steps: 10000
small_width: 512
