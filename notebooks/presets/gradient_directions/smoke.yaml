# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
steps: 3
batch_size: 16
probe_size: 12
width: 16
depth: 2
text_width: 8
descent_steps: 5
