# The paper's LeNet, data, probes and budgets, for a GPU. Untested at this size. docs/geometry.md
# lists the overrides for single figures, for the authors' code and for the other models.
estimate: true
experiments: all
repeats: 5
dataset: cifar10
grey_synthetic: true
model: lenet
sigma: 1
n_models: 100000
delta_models: 20000
survey: [mlp, lenet, resnet9, resnet18, vit]
survey_models: 10000
batch_size: 128
n_examples: 10000
n_test: 10000
steps: 3900  # 50 epochs
simplicity_steps: 3900
n_indices: 100
n_fitted: 10000
n_memorised: 10000
memorising_epochs: 100
memorising_batch: 128
tracking_steps: 100
n_images: 50000
image_steps: 19550  # 50 epochs
positive_classes: [2, 3, 4, 5, 6, 7]  # Animals against vehicles
removed_variance: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]
removed: [30, 60, 90, 120, 150, 180, 210, 240, 270, 300]
