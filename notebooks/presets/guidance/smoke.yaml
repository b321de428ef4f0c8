# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
n_examples: 96
n_test: 32
depth: 4
wide_model: mlp
plain_model: cnn
plain_steps: 2
steps: 2
long_steps: 3
batch_size: 16
guide_steps: 5
disconnect_step: 1
noise_steps: 2
rnn_width: 8
transformer_width: 8
heads: 2
sequence_batch_size: 8
copy_lengths: [2, 3]
copy_steps: 2
parity_lengths: [2, 4]
parity_steps: 2
context: 4
language_width: 8
language_depth: 2
language_steps: 2
language_guide_width: 8
language_guide_steps: 2
large_width: 12
large_depth: 3
large_steps: 2
large_guide_width: 12
wide_guide_steps: 5
scarce_examples: 32
scarce_depth: 4
n_validation: 16
kept_dimension: 4
weight_factors: [0.5, 2]
baselines: [distillation, auxiliary, raw input]
bare_depth: 3
tried_factors: [1, 3]
