# NICO++ with the budgets of the author's earlier code, for a GPU. Point dataset at NICO_DG.
estimate: true
experiments: [bias, architectures, all_pairs, growth]
repeats: 5
dataset: NICO_DG
image_size: 64
first_values: [cat, bird, bus, flower, tent] # Ours. That code merges classes into five groups.
second_values: [autumn, dim, grass, rock, water]
model: resnet18
architectures: [mlp, cnn5, resnet18, vit]
width: 256
depth: 2
lr: 0.001
steps: 5000
batch_size: 256
probe_size: 400
