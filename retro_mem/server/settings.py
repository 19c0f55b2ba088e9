"""Who may use the server, and how much of it."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from retro_mem.errors import InvalidInput

MAX_BODY_BYTES = 8_000_000
MAX_PROMPT_CHARACTERS = 1_000_000
MAX_TOKENS = 16_384
MAX_CONNECTIONS = 512


def is_loopback(host: str) -> bool:
    return host == "localhost" or (is_address(host) and ipaddress.ip_address(host).is_loopback)


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    keys: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    queue: int = 64
    read_only: bool = False

    def __post_init__(self) -> None:
        if not all(key.strip() and key.isascii() and key.isprintable() for key in self.keys):
            raise InvalidInput("An API key must be printable ASCII, and not blank.")
        if not self.keys and not is_loopback(self.host):
            raise InvalidInput(
                f"Other machines could reach {self.host or 'every address'}, so this needs a key. "
                "Set RETRO_MEM_API_KEY, or give --api-key."
            )
        if "*" in self.allowed_origins:
            raise InvalidInput("Name each origin that is allowed, as in --allow-origin http://localhost:3000.")
