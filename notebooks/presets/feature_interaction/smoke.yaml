# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
steps: 20
members: 4
width: 32
k: 8
corr_percentile: 90
n_examples: 200
n_test: 300
