# Every reading, on few examples.
experiments: all
n_test: 200
n_points: 32
