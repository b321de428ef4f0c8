# Each claim of the papers, with the tests that bear on it, as "experiment: statement".
main:
  Complexity near the data falls, rises and falls again:
    - "phases: Second descent*"
    - "phases: First descent*"
    - "phases: Ascent*"
  Robustness to attack arrives with the second descent:
    - "robustness: *"
  Late in training, the regions gather at the decision boundary:
    - "migration: *denser*"
    - "migration: *gather*"
  While the data is fitted, complexity is higher at training points than at test points:
    - "train_test: In the ascent*"
others:
  In the end, complexity is lower at training points:
    - "train_test: In the end*"
  The second descent also reaches random points:
    - "random_points: *"
  Early layers carry the excess at training points:
    - "layers: *"
  Local complexity follows the exact number of regions:
    - "exact_check: *"
  The count levels off in the directions, and grows with the radius:
    - "neighbourhood: *"
  Deeper networks reach the second descent sooner:
    - "depth: *"
  Wider networks peak higher:
    - "width: *higher"
  Wider networks peak sooner:
    - "width: *sooner"
  GELU networks have the same three phases:
    - "gelu: *"
  Batch norm raises the complexity:
    - "batch_norm: *raises*"
  Batch norm removes the first descent and most of the second:
    - "batch_norm: *descent"
  Batch norm takes away delayed robustness:
    - "batch_norm: *robustness"
  Weight decay lowers the peak and reduces the second descent:
    - "weight_decay: *"
  More data flattens the peak:
    - "data_size: *peak"
  More data brings robustness sooner:
    - "data_size: *sooner"
  More random labels give a higher and later peak:
    - "random_labels: *"
  Large initial weights delay generalisation:
    - "grokking: *delay*"
  Large initial weights remove the first descent:
    - "grokking: *first descent"
  Delayed generalisation comes with the second descent:
    - "grokking: *falls"
