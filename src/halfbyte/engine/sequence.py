"""A job while it runs."""

import random
from collections import Counter

import numpy as np

from halfbyte.backends.interface import Adjustments, Draw, Sampled
from halfbyte.engine.job import Finish, Job, Update
from halfbyte.engine.pages import NO_PAGE
from halfbyte.model.step import pages_for


class Sequence:
    def __init__(self, job: Job, prompt: np.ndarray, ctx_size: int) -> None:
        self.job, self.prompt_length = job, len(prompt)
        self.limit = ctx_size if job.max_tokens is None else min(ctx_size, len(prompt) + job.max_tokens)
        self.tokens = self._room = prompt  # the prompt and all that was sampled; only ever appended to
        self.computed = 0  # tokens whose keys and values are in the cache
        self.cached: int | None = None
        self.table = np.full((2, pages_for(self.limit)), NO_PAGE, np.int32)
        self.marks: set[int] = set()  # positions at which to take snapshots
        self.awaited: int | None = None  # which of the draws now on the device is this one's next token
        self.draft: list[int] = []
        self.logits: np.ndarray | None = None  # to fill, if this was only run for its logits
        self.ended = False

        seed = job.sampling.seed
        self._random = random.Random(None if seed in (None, -1) else int(seed) % 2**64)
        self._counts: Counter[int] = Counter()

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.awaited is not None)

    @property
    def pending(self) -> int:
        """Tokens that have yet to go through the model. While decoding, 1."""
        return self.length - self.computed

    @property
    def wants_token(self) -> bool:
        return self.length < self.limit

    def draw(self, row: int) -> Draw:
        """One random number a token, so that drafts and batching do not change a seed's text."""
        sampling, constraint = self.job.sampling, self.job.constraint
        return Draw(
            row,
            *(sampling.temperature, max(sampling.top_k, 0), sampling.top_p, sampling.min_p),
            *(self._random.random(), self._adjustments()),
            mask=constraint.mask() if constraint else None,
            logprobs=sampling.logprobs,
        )

    def append(self, token: int) -> Finish | None:
        """Add a sampled token, and say why the job ends, if it does."""
        length = len(self.tokens)
        if length == len(self._room):
            self._room = np.resize(self._room, min(self.limit, length + length // 4 + 256))
        self._room[length] = token
        self.tokens = self._room[: length + 1]
        self._counts[token] += 1
        if token in self.job.stop_tokens:
            return "stop"
        if self.job.constraint:
            self.job.constraint.advance(token)
        return None if self.wants_token else "length"

    def update(
        self, sampled: Sampled | None = None, finish: Finish | None = None, error: Exception | None = None
    ) -> Update:
        started = len(self.tokens) > self.prompt_length
        read = self.prompt_length if started else self.computed
        return Update(self.job, self.cached or 0, read, sampled, finish, error)

    def _adjustments(self) -> Adjustments | None:
        sampling = self.job.sampling
        addends = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._counts.items():
                addends[token] = (
                    addends.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
                )
        repeated = self.tokens[:0]
        if sampling.repeat_penalty != 1 and sampling.repeat_last_n:
            repeated = self.tokens if sampling.repeat_last_n < 0 else self.tokens[-sampling.repeat_last_n :]
        if not addends and not len(repeated):
            return None
        biased = np.fromiter(addends, np.int32, len(addends))
        tokens = np.union1d(biased, repeated)
        result = Adjustments(tokens, np.ones(len(tokens), np.float32), np.zeros(len(tokens), np.float32))
        result.divisors[tokens.searchsorted(repeated)] = sampling.repeat_penalty
        result.addends[tokens.searchsorted(biased)] = list(addends.values())
        return result
