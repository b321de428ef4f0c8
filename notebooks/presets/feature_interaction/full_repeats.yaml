# The experiments whose effects are too small for five repeats.
experiments: [interaction, shared_errors]
repeats: 20
seed: 2
