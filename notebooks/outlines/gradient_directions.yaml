# Each claim of the paper, with the tests that bear on it, as "experiment: statement".
main:
  The training gradient of standard networks is biased against unseen combinations:
    - "bias: *is biased*"
    - "architectures: *is biased*"
  They end at a higher loss on those combinations:
    - "bias: *final loss*"
    - "architectures: *final loss*"
  The bias grows in training:
    - "growth: *"
others:
  Generalising requires sub-networks whose test inputs were seen:
    - "seen_inputs: *"
