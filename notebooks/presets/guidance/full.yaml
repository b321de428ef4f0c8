# Every experiment, on training sets so small that the targets overfit, and so settle, within
# seconds. For a text of your own, add -p text FILE.
experiments: all
repeats: 5
seed: 2
baselines: [distillation, untrained teacher]
must_settle: true
n_examples: 256
width: 32
lr: 0.005
steps: 1200
guide_steps: 120
long_steps: 600
wide_examples: 6400
plain_steps: 600

sequence_schedule: constant
sequence_examples: 128
sequence_lr: 0.006
rnn_width: 32
copy_steps: 1200
parity_examples: 256
parity_lengths: [2, 12]
parity_lr: 0.003
parity_steps: 1200

context: 8
language_lr: 0.01
language_width: 24
language_steps: 1800
language_guide_steps: 1500
large_width: 32
large_guide_width: 64
large_steps: 1800
