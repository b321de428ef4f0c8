# As full_mnist, but twice as long, since the shallowest network peaks late.
experiments: [depth]
repeats: 5
seed: 3
dataset: mnist
steps: 20000
trough_at: 0.0015
peak_at: 0.05
depths: [1, 4]
