# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
steps: 15
probe_size: 12
