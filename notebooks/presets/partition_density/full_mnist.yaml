# The papers' data and a narrower network, which can be trained past its peak in every variant.
experiments:
  [phases, robustness, migration, exact_check, width, gelu, data_size, random_labels, grokking]
repeats: 12
seed: 2
dataset: mnist
steps: 10000
trough_at: 0.003
peak_at: 0.1
epsilon: 0.1
attack_steps: 10
widths: [24, 64]
