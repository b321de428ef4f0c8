# The claims whose premise is the data, on the paper's own. At half its size, a G takes seconds.
experiments: [conjecture, pruning]
repeats: 5
seed: 2
dataset: cifar10-16
delta_models: 4000
n_images: 10000
n_test: 10000
image_steps: 1200
pruned_share: [0.3, 0.7]
