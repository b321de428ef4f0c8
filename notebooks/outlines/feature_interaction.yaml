# Each claim of the paper, with the tests that bear on it, as "experiment: statement".
main:
  Agreement between two models equals their accuracy:
    - "agreement: *"
    - "merging: *"
  A few features are frequent, and most are rare:
    - "interaction: *long tail"
  Confident examples hold fewer features, and fewer rare ones:
    - "confidence: *"
  Frequent features are learned by more models:
    - "interaction: Frequent features*"
others:
  Training makes the tail's features rarer:
    - "*: Tail features*"
  The frequent features first grow, and are then pruned:
    - "checkpoints: The head*"
    - "checkpoints: Training leaves*"
  Examples with many features are less typical:
    - "examples: *"
  Models that share more features make more identical mistakes:
    - "shared_errors: The floor*"
    - "mixed: *"
  Identical mistakes vary more where few features are shared:
    - "shared_errors: *vary more*"
  Any two models make many identical mistakes:
    - "shared_errors: Every pair*"
  In the theory, changing one parameter alone parts agreement from accuracy:
    - "closed_form: *alone*"
  In the theory, changing two in step keeps them together:
    - "closed_form: *in step*"
  In the theory, they stay close for most shares of dominant data and most capacities:
    - "closed_form: *most values*"
  Within a narrow part of the data, agreement parts from accuracy:
    - "repartition: *"
