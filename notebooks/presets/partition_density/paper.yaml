# The papers' MNIST network, data and budget, with their sweeps, for a GPU.
estimate: true
experiments: all
repeats: 5
dataset: mnist
width: 200
depth: 3
float64: true
lr: 0.001
steps: 100000
batch_size: 200
n_checkpoints: 30
trough_at: 0.0003
peak_at: 0.01
n_points: 10000
radius: 0.05
small_radius: 0.005
max_regions: 1000000
epsilon: 0.1
attack_steps: 100
attack_step_size: 0.0156
depths: [1, 2, 3, 4, 5]
widths: [20, 100, 500, 1000, 2000]
decays: [0, 0.01, 0.1, 1.0]
sizes: [1000, 10000, 60000]
random_sizes: [1000, 5000, 10000]
cnn_steps: 100000
cnn_examples: 1000
cnn_batch_size: 200
grokking_examples: 1000
grokking_width: 200
grokking_decay: 0.01
