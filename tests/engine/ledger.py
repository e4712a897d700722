"""A back end whose cache holds token ids, so that any page read in error changes the text."""

import zlib
from dataclasses import replace

import numpy as np

from halfbyte.backends.cpu.sampling import sample
from halfbyte.model.step import FULL, PAGE, SLIDING, Capacity, Step
from tests.reference import GPT_OSS

VOCABULARY = 12


def logits_after(everything, window):
    """A hash of all that the model can see. It often goes on as it did before, so drafts get made."""
    rng = np.random.default_rng(zlib.crc32(everything.tobytes() + window.tobytes()))
    logits = rng.normal(0, 1, VOCABULARY).astype(np.float32)
    logits[(everything[-1] + 1) % VOCABULARY] += 6
    return logits


class Ledger:
    def __init__(self, ctx_size=1024, window=128, tokens=128, sequences=4, snapshots=16, runs_ahead=False):
        self.config = replace(GPT_OSS, vocab_size=VOCABULARY, window=window)
        self.capacity, self.runs_ahead = (
            Capacity.sized(ctx_size, window, tokens, sequences, snapshots),
            runs_ahead,
        )
        self.pools = [np.full((pages, PAGE), -7, np.int32) for pages in self.capacity.pages]
        self.steps = []  # each step's spans' lengths

    def forward(self, spans):
        spans = [replace(s, tokens=[t if t >= 0 else self.drawn[-1 - t] for t in s.tokens]) for s in spans]
        Step(self.capacity).fill(spans)  # raises if the step is larger than promised
        self.steps.append([len(span.tokens) for span in spans])
        window, self.rows = self.config.window, []
        for span in spans:
            for pool in (FULL, SLIDING) if window else (FULL,):
                self.pools[pool][self._places(span, pool, span.start, span.start + len(span.tokens))] = (
                    span.tokens
                )
        for span in spans:
            end = span.start + len(span.tokens)
            self._places(span, SLIDING if window else FULL, max(0, span.start - window + 1), end)
            for length in range(end - span.outputs + 1, end + 1):
                everything = self.pools[FULL][self._places(span, FULL, 0, length)]
                recent = self._places(span, SLIDING, max(0, length - window), length) if window else ([], [])
                self.rows.append(logits_after(everything, self.pools[SLIDING][recent]))

    def _places(self, span, pool, first, end):
        page, slot = np.divmod(np.arange(first, end), PAGE)
        assert (span.pages[pool, page] >= 0).all()
        return span.pages[pool, page], slot

    def sample(self, draws):
        sampled = [sample(self.rows[draw.row], draw) for draw in draws]
        self.drawn = [one.token for one in sampled]
        return lambda: sampled

    def logits(self):
        return np.array(self.rows)

    def copy_page(self, pool, source, target):
        self.pools[pool][target] = self.pools[pool][source]

    def close(self):
        pass
