# The paper's models, data and 100 epochs, for a GPU. Choose a few experiments at a time.
# Point dataset at ImageNet's folder, text at WikiText-103's, and tokens at bert-base-cased's file.
estimate: true
experiments: all
repeats: 5
n_test: 50000

dataset: imagenet
n_examples: 1281167
top: 5
model: imagenet_deep_fcn
guide_model: imagenet_resnet18
wide_model: imagenet_wide_fcn
plain_model: imagenet_plain50
plain_guide_model: imagenet_resnet50
vit_model: imagenet_vit
lr: 0.0001
schedule: step
steps: 500400
long_steps: 500400
plain_steps: 500400
batch_size: 256
disconnect_step: 300
noise_steps: 300
noise_lr: 0.0001
guide_shares: [0.2, 0.4, 0.6, 0.8]
# Ours: the guides' training, and the shift.
guide_lr: 0.001
vit_lr: 0.0001
guide_steps: 500400
shift: 32

rnn_width: 512
rnn_depth: 4
transformer_width: 512
transformer_depth: 4
heads: 16
shared_layers: true
sequence_batch_size: 256
clip: 0.25
copy_lengths: [20, 40]
copy_steps: 31250
parity_lengths: [2, 50]
text: wikitext-103
tokens: wikitext-103/tokenizer.json
language_width: 512
language_depth: 4
language_guide_width: 512
# Ours: the learning rates, the context, and so the steps in an epoch.
sequence_lr: 0.0001
language_lr: 0.0001
parity_steps: 31250
context: 50
language_steps: 900000
language_guide_steps: 900000
