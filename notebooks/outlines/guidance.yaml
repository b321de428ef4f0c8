# Each claim of the paper, with the tests that bear on it, as "experiment: statement".
main:
  A trained guide helps a very deep fully connected network:
    - "guides: A trained guide helps"
  An untrained guide helps it too:
    - "guides: An untrained guide helps"
  A transformer, trained or not, helps an RNN to copy:
    - "copy_paste: *guide helps"
  A trained RNN helps a transformer on parity:
    - "parity: *guide helps"
others:
  A trained ResNet helps a deep ConvNet that has no shortcuts:
    - "deep_convnet: *a trained guide helps"
  For the deep FCN and on copy-paste, the untrained guide is the better one:
    - "*: *n untrained guide helps more than a trained one"
  On the other tasks, the trained guide is the better one:
    - "*: *a trained guide helps more than an untrained one"
  For the deep ConvNet and on parity, an untrained guide gains little:
    - "*: *gains less than*"
  A guide helps a wide fully connected network:
    - "wide_fcn: *guide helps"
  A guide curbs overfitting:
    - "overfitting: *validation loss"
  A transformer helps an RNN to predict text:
    - "*language: *guide helps"
  With a guide, a larger RNN beats a small one:
    - "large_language: *beats the small one"
  Guidance beats distillation in every task:
    - "*: *uidance beats distillation"
    - "*: *guides better than it teaches"
  Distillation gains little from a trained teacher, and nothing from an untrained one:
    - "distillation: *"
  The untrained guide is matched sooner, except on parity:
    - "*: *is matched sooner*"
  Early layers align sooner:
    - "alignment_order: Early layers*"
  A guide lowers the training loss:
    - "overfitting: *training loss"
  Alignment on noise, before training, curbs overfitting:
    - "noise: A start on*"
  A guide that is fed noise still helps, though less:
    - "controls: *"
    - "noise: A guide fed noise*"
  The gain remains if the guide is dropped early:
    - "disconnect: *"
  Early on, only an untrained guide keeps the layers' dimension up:
    - "rank: Early on*"
  In the end the dimension is the same with or without it:
    - "rank: At the end*"
  A penalty on the dimension can replace an untrained guide:
    - "regulariser: *"
  Guidance also works with RSA and with ridge regression:
    - "rsa: *helps*"
    - "ridge: *helps*"
  Those similarities do better than CKA:
    - "*: *beats CKA*"
  Guiding a few layers is enough, and the first few do better than all:
    - "subsets: *"
  An RNN gains from several guide layers on each of its own:
    - "collisions: Several*"
  An RNN gains more at its late layers:
    - "collisions: *late layers"
  A probe reads little from an untrained guide, though more than chance:
    - "probes: *"
  A ResNet and a ViT are more alike early than late:
    - "guide_similarity: *"
  Guided targets inherit the likeness of their guides' errors:
    - "error_consistency: *"
