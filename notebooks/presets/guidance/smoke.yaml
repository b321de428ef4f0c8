# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
steps: 10
depth: 6
guide_steps: 10
n_examples: 256
n_test: 128
