"""The classes' shares among some inputs: put them back as usual, or tell how they have moved.

Logits are (example, class) or (model, example, class), in float64 on the CPU.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot


def of_votes(logits: Tensor) -> Tensor:
    votes = logits.argmax(-1).flatten()
    return votes.bincount(minlength=logits.shape[-1]).double() / len(votes)


def balanced_votes(logits: Tensor, shares: Tensor) -> Tensor:
    """Each example's class, once a bias for each class gives the votes these shares.

    That is the assignment with the highest sum of logits, by Sinkhorn's iteration as it cools.
    """
    scores = logits - logits.mean(0)
    scores = scores / scores.std().clamp_min(1e-300)
    for temperature in [0.3] * 15 + [0.1] * 15 + [0.03] * 15:
        found = (scores / temperature).softmax(1).mean(0)
        scores += temperature * ((shares + 1e-9) / (found + 1e-9)).log()
    return scores.argmax(1)


def reweighting(known: Tensor, y: Tensor, right: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Weights for the labelled examples that give their classes the shares of the new inputs.

    The shares come from the confusion matrix (Lipton et al. 2018). The accuracy at those shares
    is linear in the votes, and the second result is each example's residual under that line. Its
    spread gives the sampling error, with that of the shares.
    """
    from scipy.optimize import nnls

    members = one_hot(y.unique(return_inverse=True)[1]).double()
    members /= members.sum(0)
    votes = one_hot(known.argmax(2), known.shape[2]).sum(0).double() / len(known)
    confusion = members.T @ votes
    weights = members @ torch.from_numpy(nnls(confusion.T.numpy(), of_votes(new).numpy())[0])
    weights = weights / weights.sum() if weights.any() else weights + 1 / len(y)
    centred = right - weights @ right
    return weights, centred - votes @ (confusion.pinverse() @ (members.T @ centred))
