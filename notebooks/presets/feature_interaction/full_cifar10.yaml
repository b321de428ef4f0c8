# The paper cuts CIFAR-10 by its share of blue, which takes colour.
experiments: [repartition]
repeats: 5
seed: 2
dataset: cifar10-16
small_members: 4
small_lr: 0.02
small_steps: 600
