# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
steps: 20
n_models: 300
n_examples: 200
