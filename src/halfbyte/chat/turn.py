"""One request's way through the engine."""

import datetime
import time
from functools import cached_property
from typing import Literal

from halfbyte.backends.interface import Sampled
from halfbyte.chat.events import Done, Event, Logprob, Reading, Reasoning, Text
from halfbyte.chat.format import Format, Parser, Plain, Prompt, Said
from halfbyte.chat.guide import Guide, Steps
from halfbyte.chat.harmony import Harmony
from halfbyte.chat.request import Request
from halfbyte.chat.stops import Stops
from halfbyte.chat.tokenizer import Tokenizer
from halfbyte.engine.job import Job, Update
from halfbyte.errors import ContextError, InputError
from halfbyte.formats.vocabulary import Vocabulary

_IDLE_SECONDS = 3600


class Chat:
    """Starts turns for one model."""

    def __init__(self, vocabulary: Vocabulary, family: str, vocab_size: int, ctx_size: int) -> None:
        self.tokenizer = Tokenizer(vocabulary, family, vocab_size)
        self.template, self.family, self.ctx_size = vocabulary.chat_template, family, ctx_size
        self.steps = Steps(self.tokenizer)
        self._date, self._last_used = datetime.date.today(), time.time()

    def render(self, request: Request) -> Prompt:
        return self._format(request).render(request, self._today())

    def start(self, request: Request) -> "Turn":
        """Raises InputError if the request cannot run."""
        prompt, form = self.render(request), self._format(request)
        if not prompt.tokens:
            raise InputError("the prompt is empty")
        if len(prompt.tokens) >= self.ctx_size:
            raise ContextError(len(prompt.tokens), self.ctx_size)
        for token in (min(prompt.tokens), max(prompt.tokens), *request.sampling.logit_bias):
            self.tokenizer.piece(token)
        if request.callable_tools:
            _ = self.steps.grammars  # slow the first time, so not left for the middle of an answer
        script = form.script(request)
        job = Job(
            prompt.tokens,
            request.sampling,
            max_tokens=request.max_tokens,
            # A script keeps the model from stopping early, and knows when nothing more can be said.
            stop_tokens=frozenset() if request.ignore_eos and not script else self.tokenizer.stop_tokens,
            constraint=Guide(script) if script else None,
            boundaries=prompt.boundaries,
            cache_prompt=request.cache_prompt,
        )
        return Turn(job, request, form.parser(request), self.tokenizer)

    def _format(self, request: Request) -> Format:
        return self._chat_format if request.prompt is None else Plain(self.tokenizer, self.steps)

    @cached_property
    def _chat_format(self) -> Format:
        if self.family == "gpt-oss":
            return Harmony(self.tokenizer, self.steps)
        from halfbyte.chat.granite import Granite

        return Granite(self.tokenizer, self.steps, self.template)

    def _today(self) -> datetime.date:
        """The date opens every prompt, so a new one voids the cache. It waits for a pause, up to a day."""
        today, now = datetime.date.today(), time.time()
        if now - self._last_used > _IDLE_SECONDS or (today - self._date).days > 1:
            self._date = today
        self._last_used = now
        return self._date


class Turn:
    """Turns a job's updates into events. A stop string ends the turn before its job: cancel the job then."""

    def __init__(self, job: Job, request: Request, parser: Parser, tokenizer: Tokenizer) -> None:
        self.job, self._parser, self._tokenizer = job, parser, tokenizer
        self._stops = Stops(request.stop)
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []  # of the tokens whose text has not been sent yet
        self._called = False
        self._started = self._first_token = time.perf_counter()
        self.done = False

    def read(self, update: Update) -> list[Event]:
        """Raises the job's error, if it ended with one."""
        if update.error:
            raise update.error
        events: list[Event] = []
        if not self._tokens:
            self._first_token = time.perf_counter()
            events.append(Reading(update.cached, update.read, len(self.job.prompt)))
        if update.sampled:
            self._tokens.append(update.sampled.token)
            said = self._parser.add(update.sampled.token)
            if update.sampled.logprob is not None:
                self._note_logprob(update.sampled, said)
            events += self._filter(said)
        if update.finish and not self._stops.matched:
            events += self._filter(self._parser.flush())
            events += self._text(self._stops.flush())
        if update.finish or self._stops.matched:
            events.append(self._finish(update))
        return events

    def _filter(self, said: list[Said]) -> list[Event]:
        """Stop strings see only the answer: a model often mentions one while it reasons."""
        events: list[Event] = []
        for event in said:
            if self._stops.matched:
                break
            if isinstance(event, Text):
                events += self._text(self._stops.add(event.text))
            elif isinstance(event, Reasoning):
                events += [*self._text(self._stops.flush()), Reasoning(event.text, len(self._tokens))]
            else:
                self._called = True
                events += [*self._text(self._stops.flush()), event]
        return events

    def _text(self, text: str) -> list[Event]:
        if not text:
            return []
        logprobs, self._logprobs = tuple(self._logprobs), []
        return [Text(text, logprobs, len(self._tokens))]

    def _note_logprob(self, sampled: Sampled, said: list[Said]) -> None:
        pieces = self._tokenizer.pieces
        is_control = sampled.token in self._tokenizer.control_tokens
        if any(isinstance(event, Text) for event in said) or (self._parser.answering and not is_control):
            top = tuple(Logprob(token, pieces[token], logprob) for token, logprob in sampled.top)
            self._logprobs.append(Logprob(sampled.token, pieces[sampled.token], sampled.logprob or 0.0, top))

    def _finish(self, update: Update) -> Done:
        self.done = True
        finish: Literal["stop", "length", "tool_calls"] = "tool_calls" if self._called else "stop"
        if update.finish == "length" and not self._stops.matched:
            finish = "length"
        return Done(
            finish,
            self._stops.matched,
            tuple(self._tokens),
            prompt_tokens=len(self.job.prompt),
            cached_tokens=update.cached,
            reasoning_tokens=self._parser.reasoning_tokens,
            prompt_seconds=self._first_token - self._started,
            output_seconds=time.perf_counter() - self._first_token if len(self._tokens) > 1 else 0.0,
        )
