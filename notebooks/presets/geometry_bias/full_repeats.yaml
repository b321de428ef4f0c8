# The experiments whose effects are too small for four repeats.
experiments: [simplicity, unseen_removal]
repeats: 12
seed: 2
