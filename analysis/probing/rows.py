"""Join batches as they come."""

from torch import Tensor


class Rows:
    """One block for the `expected` rows. A list and `torch.cat` would hold everything twice."""

    def __init__(self, expected: int) -> None:
        self._expected, self._count = expected, 0

    def __len__(self) -> int:
        return self._count

    def append(self, part: Tensor) -> None:
        if not self._count:  # The block waits for the second, so that its size can be refused.
            self._block, self._count = part.clone(), len(part)
            return
        if part.shape[1:] != self._block.shape[1:]:
            raise ValueError("The layers' sizes differ between batches. Pad all to one length.")
        if (end := self._count + len(part)) > len(self._block):
            size = self._expected if self._expected >= end else 2 * end
            held, self._block = self.joined, part.new_empty(size, *part.shape[1:])
            self._block[: self._count] = held
        self._block[self._count : end], self._count = part, end

    @property
    def joined(self) -> Tensor:
        return self._block[: self._count]
