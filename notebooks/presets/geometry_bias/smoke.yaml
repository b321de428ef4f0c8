# Every experiment, tiny. It shows that the notebook runs; its numbers mean nothing.
experiments: all
repeats: 1
n_models: 60
delta_models: 20
members: 2
survey: [cnn, small_vit]
survey_models: 2
steps: 10
batch_size: 128
n_examples: 128
n_test: 128
n_indices: 2
examples_per_weight: 0.01
n_memorised: 32
memorising_epochs: 3
tracking_steps: 2
n_images: 200
image_steps: 10
removed: [4]
removed_variance: [0.5]
pruned_share: [0.5]
simplicity_steps: 5
n_fitted: 32
rounds: 1
candidates: 4
candidate_sizes: [1000]
candidate_steps: 8
