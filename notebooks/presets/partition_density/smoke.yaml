# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
steps: 100
width: 16
depth: 2
n_examples: 200
n_points: 20
trough_at: 0.05
peak_at: 0.5
