# Few examples and a high rate bring the CNN's second descent within reach of a CPU.
experiments: [batch_norm, weight_decay]
repeats: 5
seed: 2
lr: 0.01
cnn_steps: 15000
cnn_examples: 64
peak_at: 0.1
attack_steps: 10
decays: [0.01, 0.1] # Times this rate, the larger is the strongest that the paper tries.
