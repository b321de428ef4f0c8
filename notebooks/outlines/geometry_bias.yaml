# Each claim of the paper, with the tests that bear on it, as "experiment: statement".
main:
  Unlike an MLP, a CNN favours some input directions from the start:
    - "spectrum: *"
    - "architectures: *"
  A task is learned worse if it lies in directions that the architecture ignores:
    - "donut: *"
    - "unit_probes: *donut*"
  In those directions a network cannot even memorise, and its geometry hardly moves:
    - "memorisation: *flip G*"
    - "unit_probes: *memorising*"
  In any architecture, the geometry starts to move along GSG:
    - "conjecture: *"
  The examples that the architecture sees least are the best ones to drop:
    - "pruning: *"
others:
  The geometry only changes within the top directions of GSG:
    - "memorisation: *top of GSG"
  Labels are harder to learn along G's later directions:
    - "eigen_index: *"
    - "unit_probes: *linear rule*"
  A network prefers the simpler of two cues only where it can see it:
    - "simplicity: *"
  A wide MLP's geometry starts to move along the data:
    - "theorem_mlp: *"
  A wide linear convolution's geometry starts to move along GSG:
    - "theorem_conv: *"
  Early in real training, the geometry moves towards GSG:
    - "tracking: *"
  On real images, labels are harder to learn along the later features:
    - "real_index: *falls with the index"
  A harder rule is lost at an earlier feature:
    - "real_index: *sooner*"
  Removing what the architecture ignores does little harm:
    - "unseen_removal: *"
