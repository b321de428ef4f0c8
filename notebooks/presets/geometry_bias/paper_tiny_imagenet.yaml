# The paper's Figure 4 on Tiny ImageNet with ResNet-9, for a GPU. Untested at this size. Give the
# unpacked folder with -p dataset PATH, unless it lies in the working folder.
estimate: true
experiments: [real_index]
repeats: 5
dataset: tiny-imagenet-200
model: resnet9
activation: gelu
sigma: 1
n_models: 100000
batch_size: 128
n_examples: 10000
n_fitted: 10000
n_test: 2000
n_images: 100000
steps: 2340  # 30 epochs
n_indices: 30
