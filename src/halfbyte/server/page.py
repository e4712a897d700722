"""Serves the chat page: the files in web/, and nothing else."""

from functools import partial
from pathlib import Path

from starlette.requests import Request as Http
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

_WEB = Path(__file__).with_name("web")
# Windows takes these from its registry, where they are often wrong.
_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# Whatever a model writes into the page can run no script and load nothing from elsewhere.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


async def _file(path: Path, http: Http) -> Response:
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES.get(path.suffix))


async def _home(http: Http) -> Response:
    """Ollama's clients probe this address, and some check the words."""
    if "text/html" in http.headers.get("accept", ""):
        return await _file(_WEB / "index.html", http)
    return PlainTextResponse("Ollama is running", headers={"Vary": "Accept"})


routes = [
    Route("/", _home),
    *(
        Route(f"/{path.relative_to(_WEB).as_posix()}", partial(_file, path))
        for path in _WEB.rglob("*")
        if path.is_file()
    ),
]
