"""`halfbyte stop`."""

from halfbyte.cli import flags
from halfbyte.cli.client import Server, ServerError


@flags.command
@flags.model()
def command(model: str) -> None:
    """Unload MODEL from the servers that have it. They keep running, and load it again when asked."""
    named = [(server, name) for server in Server.all() if (name := server.name_for(model))]
    if not named:
        raise ServerError(f"no running server has the model {model}; `halfbyte ps` lists the loaded ones")
    for server, name in named:
        server.call("/api/generate", {"model": name, "keep_alive": 0, "stream": False}, timeout=None)
