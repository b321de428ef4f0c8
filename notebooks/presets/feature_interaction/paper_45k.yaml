# The paper's 45k ensemble on CIFAR-10, behind its Figs. 2 and 3, for a GPU.
# The 100 epochs, the momentum and the schedule are our choices.
estimate: true
experiments: [interaction, confidence, examples, agreement, checkpoints, shared_errors, thresholds, merging, repartition]
repeats: 3
dataset: cifar10
model: resnet18
depth: 0
width: 512
lr: 0.1
steps: 45000
n_examples: 45000
subsets: pooled
corr_percentile: 90
small_members: 6
small_examples: 45000
small_steps: 45000
small_width: 512
