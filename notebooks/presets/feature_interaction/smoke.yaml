# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 2
steps: 8
members: 6
width: 32
k: 8
corr_percentile: 90
corr_percentiles: [80, 90]
data_percentiles: [80, 90]
checkpoint_epochs: [1, 4]
mixed_depths: [1, 2]
n_examples: 200
n_test: 300
small_members: 3
small_examples: 100
small_steps: 5
code_counts: [3, 30]
draws: 2000
forecast_members: 3
forecast_examples: 60
