# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
rivals: [cnn]
steps: 5
lr_factors: [0.3, 1]
n_examples: 300
n_test: 100
n_points: 20
n_models: 24
k: 4
