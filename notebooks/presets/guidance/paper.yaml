# The paper's models, data and 100 epochs (§4, App. C), for a GPU. Choose a few experiments at a time.
# Point dataset at ImageNet's folder, text at WikiText-103's, and tokens at GPT-2's tokenizer.json.
estimate: true
experiments: all
repeats: 5
baselines: [distillation, untrained teacher, auxiliary, raw input, other batch]
# Every arm takes the best of five rates. The paper does not list them, so these lie around its
# winners (Table 4). With -p lr_factors 1 those are used as they are, without trials.
lr_factors: [0.25, 0.5, 1, 2, 4]
tuned: all
n_test: 50000
n_validation: 10000 # Cut from the training split, for images and text too.

dataset: imagenet
n_examples: 1281167
scarce_examples: null
scarce_depth: null
top: 5
model: deep_fcn
width: 2048
depth: 50 # The authors' code has another one: imagenet_deep_fcn, with its own width and depth.
guide_model: imagenet_resnet18
wide_model: imagenet_wide_fcn
plain_model: imagenet_plain50
plain_guide_model: imagenet_resnet50
vit_model: imagenet_vit
lr: 0.0001
guided_lr: 0.00005
wide_lr: 0.0001
plain_lr: 0.001
schedule: constant
steps: 500400
long_steps: 500400
plain_steps: 500400
batch_size: 256
disconnect_step: 300
early_step: 300
noise_steps: 300
guide_shares: [0.2, 0.4, 0.6, 0.8]
# Ours: the image guides' training, the rate on noise, the regulariser's dimension, and the shift.
guide_lr: 0.001
vit_lr: 0.0001
guide_schedule: step
guide_steps: 500400
wide_guide_steps: 500400
noise_lr: 0.0001
kept_dimension: 64
shift: 32

sequence_batch_size: 256
sequence_examples: 80000
sequence_lr: 0.0001
sequence_schedule: constant
clip: null
rnn_width: 768
rnn_depth: 4
transformer_width: 768
transformer_depth: 4
heads: 12
copy_lengths: [9, 19] # 20 to 40 tokens in all. The authors' code copies [20, 40] digits.
copy_steps: 31250
parity_lengths: [2, 50]
parity_steps: 31250 # Ours: the size of the training set, which is that of copy-paste.
parity_width: 64
parity_depth: 1
parity_heads: 4
parity_lr: 0.001
parity_guide_lr: 0.01

text: wikitext-103
tokens: wikitext-103/tokenizer.json
context: 75 # App. C.1.3. §4 says 50.
language_width: 512
language_depth: 4
language_activation: relu
language_lr: 0.0001
language_clip: 0.25 # The value is from the authors' code.
language_heads: 16
language_guide_width: 512
language_guide_context: 256
large_context: 128
large_width: 1024
large_depth: 6
large_guide_width: 1024
# 100 epochs of about 115 million tokens, at each context.
language_steps: 600000
large_steps: 350000
language_guide_steps: 175000
