"""The routes, and the server's life from binding its port to a clean exit."""

import asyncio
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.types import ASGIApp

from halfbyte.errors import HalfbyteError, InputError
from halfbyte.progress import Progress, silent
from halfbyte.server import page
from halfbyte.server.access import Access
from halfbyte.server.dialects import (
    anthropic,
    chat,
    completions,
    llama,
    models,
    ollama,
    ollama_models,
    responses,
)
from halfbyte.server.refusal import Refusal
from halfbyte.server.service import Service
from halfbyte.server.settings import Settings

_DIALECTS = (chat, completions, responses, models, anthropic, ollama, ollama_models, llama)
_HEADERS = [("Server", "halfbyte"), ("X-Content-Type-Options", "nosniff")]


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before anything slow happens. Port 0 takes any that is free."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise InputError(f"cannot listen on {host} port {port}: {reason}") from None
    # Connections inherit this. Without it, a small write can wait 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    settings: Settings,
    listener: socket.socket,
    progress: Progress = silent,
    on_ready: Callable[[Service], None] = lambda service: None,
) -> None:
    """Serve until SIGTERM or Ctrl-C. Raises if the model named at the start cannot be loaded."""
    asyncio.run(_serve(Service(settings, progress), listener, on_ready))


async def _serve(service: Service, listener: socket.socket, on_ready: Callable[[Service], None]) -> None:
    server = _Server(service)
    # Uvicorn raises the signal again once it has shut down. A clean end should exit with 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)

    async def load() -> None:
        try:
            if entry := service.catalog.default:
                async with service.pool.use(entry):
                    service.starting = False
            on_ready(service)
        except Exception:
            if not server.should_exit:
                server.should_exit = True
                raise

    loading = asyncio.create_task(load())
    await server.serve([listener])
    await service.pool.close()  # a signal during start-up skips `shutdown`
    await loading


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            _application(service),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=_HEADERS,
            timeout_keep_alive=120,  # longer than clients keep a connection, so that they close it first
            timeout_graceful_shutdown=3,
        )
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._service.pool.close()  # first, so that open streams end with an error of their dialect
        await super().shutdown(sockets)


def _application(service: Service) -> ASGIApp:
    handlers = dict.fromkeys((HalfbyteError, HTTPException, 500), _refuse) | {ClientDisconnect: _gone}
    routes = [route for module in (*_DIALECTS, page) for route in module.routes]
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.state.service = service
    # The chat page must load before it can ask for a key.
    return Access(app, service.settings, {"/health", "/v1/health", *(route.path for route in page.routes)})


async def _refuse(http: Http, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {http.method} {http.scope['path'][:200]}")
    return Refusal.of(error).response(http.scope["path"])


async def _gone(http: Http, error: Exception) -> Response:
    return Response(status_code=400)
