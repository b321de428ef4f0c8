# Every experiment at the small setting, on four architectures.
experiments: all
repeats: 5
rivals: [cnn, resnet, small_vit]
