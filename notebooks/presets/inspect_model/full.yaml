# Every reading, on as many examples as a small model gets by default.
experiments: all
n_points: 512
