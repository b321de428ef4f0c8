# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
steps: 100
width: 16
depth: 2
n_examples: 100
n_checkpoints: 3
trough_at: 0.3
peak_at: 0.6
n_points: 20
n_compared: 20
small_radius: 0.2
n_slices: 2
attack_steps: 2
depths: [1, 2]
widths: [8, 16]
sizes: [100, 200]
random_sizes: [50, 100]
grokking_examples: 50
grokking_width: 16
cnn_steps: 20
cnn_examples: 32
cnn_batch_size: 8
forecast_runs: 4
