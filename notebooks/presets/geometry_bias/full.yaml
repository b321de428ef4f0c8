# Every experiment at the small setting, with the lighter architectures and fewer tracked runs.
experiments: all
repeats: 4
survey: [mlp, lenet, resnet, small_vit]
members: 10
