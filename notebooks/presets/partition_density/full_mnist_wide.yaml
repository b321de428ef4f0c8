# The papers' own network, optimiser and data, for their claims about single points.
experiments: [random_points, train_test, layers]
repeats: 5
seed: 2
dataset: mnist
width: 200
depth: 3
lr: 0.001
batch_size: 200
steps: 12000
n_checkpoints: 8
trough_at: 0.0025
peak_at: 0.0833
radius: 0.05
