# The paper's ensemble on SVHN, for a GPU.
# The 100 epochs, the momentum and the schedule are our choices.
estimate: true
experiments: [interaction, confidence, examples, agreement, checkpoints, shared_errors, thresholds]
repeats: 3
dataset: svhn
model: resnet18
depth: 0
width: 512
lr: 0.1
steps: 45000
n_examples: 45000
subsets: pooled
corr_percentile: 90
