"""What every dialect stands on: finding the model, filling in defaults, and running a request."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from halfbyte.chat import Done, Event, Reasoning, Request, ToolCall
from halfbyte.chat.request import EFFORTS, Effort
from halfbyte.progress import Progress
from halfbyte.server import wire
from halfbyte.server.catalog import Catalog, Entry
from halfbyte.server.memory import Calls, Store
from halfbyte.server.metrics import Metrics
from halfbyte.server.pool import Pool
from halfbyte.server.refusal import Refusal
from halfbyte.server.settings import MAX_IN_FLIGHT, STORED_RESPONSES, Settings

log = logging.getLogger("halfbyte")


@dataclass(frozen=True)
class Target:
    """The model that a request is for."""

    entry: Entry
    name: str  # as the client said it, since some clients check the reply's
    effort: Effort | None = None  # from a name such as gpt-oss:20b:high
    keep_alive: float | None = None


class Service:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self.settings = settings
        self.catalog = Catalog(settings)
        self.pool = Pool(settings, progress)
        self.metrics = Metrics(self.pool)
        self.responses: Store[Any] = Store(STORED_RESPONSES)
        self.downloads: dict[str, Any] = {}
        self.starting = self.catalog.default is not None
        self._calls = Calls()
        self._in_flight = 0

    async def target(self, name: str, keep_alive: float | None = None) -> Target:
        base, _, suffix = name.rpartition(":")
        effort = EFFORTS.get(suffix) if base and not self.catalog.known(name) else None
        entry = await self.catalog.find(base if effort else name)
        return Target(entry, name or entry.name, effort, keep_alive)

    def context_size(self, entry: Entry) -> int:
        """Until the model is loaded, what it will get if memory allows."""
        slot = self.pool.slot_of(entry)
        if slot and slot.ready:
            return slot.plan.ctx_size
        return self.settings.options.ctx_size or entry.context_length

    async def ask(self, target: Target, order: wire.Encode | wire.Spell) -> Any:
        async with self.pool.use(target.entry) as child:
            return await child.ask(order)

    async def render(self, target: Target, request: Request) -> list[int]:
        async with self.pool.use(target.entry) as child:
            return await child.ask(wire.Render(self._complete(target, request)))

    async def run(self, target: Target, requests: Sequence[Request], emit: Callable[[Event], None]) -> None:
        """Pass on the events of each request in turn. Cancelling this cancels the work, wherever it is."""
        if self._in_flight >= MAX_IN_FLIGHT:
            raise Refusal(429, f"the server already has {MAX_IN_FLIGHT} requests; try again shortly")
        self._in_flight += 1
        try:
            async with self.pool.use(target.entry, target.keep_alive) as child:
                for request in requests:
                    watcher = _Watcher(emit, self._calls)
                    with child.order(self._complete(target, request), watcher):
                        self._account(target, await watcher.done)
        except asyncio.CancelledError:
            self.metrics.cancelled.inc()
            raise
        finally:
            self._in_flight -= 1

    def _complete(self, target: Target, request: Request) -> Request:
        settings, budget = self.settings, request.reasoning_budget
        limits = [limit for limit in (request.max_tokens, settings.max_tokens) if limit is not None]
        return replace(
            request,
            messages=self._calls.restore(request.messages),
            effort=target.effort or request.effort or settings.effort,
            reasoning_budget=settings.reasoning_budget if budget is None else budget,
            max_tokens=min(limits, default=None),
        )

    def _account(self, target: Target, done: Done) -> None:
        self.metrics.count(done)
        log.info(
            "%s: read %d tokens (%d cached) in %.2f s, wrote %d at %.1f tokens/s, %s",
            *(target.entry.name, done.prompt_tokens, done.cached_tokens, done.prompt_seconds),
            *(done.output_tokens, done.output_speed, done.finish),
        )


class _Watcher:
    """Passes one request's events on, and notes its calls and its end."""

    def __init__(self, emit: Callable[[Event], None], calls: Calls) -> None:
        self._emit, self._calls = emit, calls
        self._reasoning: list[str] = []
        self.done: asyncio.Future[Done] = asyncio.get_running_loop().create_future()

    def __call__(self, item: Event | Exception) -> None:
        if self.done.done():
            return
        match item:
            case Reasoning(text):
                self._reasoning.append(text)
            case ToolCall():
                self._calls.remember(item, "".join(self._reasoning))
            case Done():
                self.done.set_result(item)
            case Exception():
                self.done.set_exception(item)
                return
        self._emit(item)
