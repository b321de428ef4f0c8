# The experiments of full whose effects are too small for five repeats.
experiments:
  [guides, alignment_order, rank, wide_fcn, copy_paste, parity, distillation, disconnect,
   overfitting]
repeats: 12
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

sequence_schedule: constant
sequence_examples: 128
sequence_lr: 0.006
rnn_width: 32
copy_steps: 1200
parity_examples: 256
parity_lengths: [2, 12]
parity_lr: 0.003
parity_steps: 1200
