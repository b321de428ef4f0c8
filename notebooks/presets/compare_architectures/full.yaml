# Every experiment at the small setting, on four architectures.
experiments: all
repeats: 5
rivals: [cnn, resnet, small_vit]
lr_factors: [0.03, 0.1, 0.3, 1, 3]
