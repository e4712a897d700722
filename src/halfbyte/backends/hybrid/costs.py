"""The cost model. It shares experts out between the CPU and the link, and gives `plan` its estimates."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rates:
    """How fast experts in RAM can be used, in bytes of expert a second."""

    cpu: float  # by the CPU's kernels, with one token each, when memory is the limit
    arithmetic: float  # by the same with many tokens, counting an expert's bytes once for each token
    link: float  # by the card
    both: float  # by the two at once, for they share the RAM

    def seconds(self, tokens: np.ndarray, expert_bytes: int) -> np.ndarray:
        """Item i is the time taken if the CPU runs the first i experts and the card fetches the others.

        `tokens` holds each expert's number of tokens.
        """
        each = np.hypot(1 / self.cpu, (tokens - 1) / self.arithmetic)
        cpu = np.concatenate([[0], np.cumsum(each)])
        link = np.arange(len(tokens), -1, -1) / self.link
        seconds = np.maximum(cpu, link)
        seconds[1:-1] = np.maximum(seconds[1:-1], len(tokens) / self.both)
        return seconds * expert_bytes

    def cpu_share(self, tokens: np.ndarray) -> int:
        """How many experts the CPU should run, given in order of rising `tokens`."""
        seconds = self.seconds(tokens, 1)
        # Where it makes little difference, leave the link free to fill the cache.
        return int(np.flatnonzero(seconds <= 1.05 * seconds.min())[-1])
