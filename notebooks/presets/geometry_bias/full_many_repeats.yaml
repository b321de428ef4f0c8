# The two experiments with the smallest effects.
experiments: [theorem_conv, tracking]
repeats: 48
seed: 2
members: 10
