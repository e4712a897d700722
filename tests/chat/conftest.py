import pytest

from halfbyte.chat.turn import Chat
from halfbyte.formats.checkpoint import open_checkpoint


@pytest.fixture(scope="session")
def harmony(toy_gguf):
    return Chat(open_checkpoint(toy_gguf).vocabulary(), "gpt-oss", 201088, 131072)
