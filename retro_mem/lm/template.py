"""The tokens that a model's chat template puts around each turn. Users' text never passes through the template."""

from functools import cached_property
from itertools import takewhile
from typing import Any

from retro_mem.lm.tokens import Encoder

_SYSTEM, _USER, _REPLY, _NEXT = "@@system text@@", "@@user text@@", "@@reply text@@", "@@next text@@"


class Template:
    """A chat is `opening`, a user's text, `to_reply`, the reply, `to_user`, the user's next text, and so on."""

    def __init__(self, tokenizer: Any, encoder: Encoder) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        self.is_chat = bool(tokenizer.chat_template)
        before, self._after = tokenizer.bos_token or "", "\n"
        if self.is_chat:
            before, _, self._after = self._render(user=_USER).partition(_USER)
        self.prefix = self._ids(before)
        self.to_reply = self._ids(self._after if self.is_chat else "\nAssistant:")
        self.lead = self._lead()

    def to_opened_reply(self, start: str) -> list[int]:
        return self._ids(self._after + start)

    def opening(self, system: str | None) -> list[int]:
        if not self.is_chat:
            return self.prefix + self._encoder.ids(f"{system}\n\nUser: " if system else "User: ")
        if not system:
            return self.prefix
        if self._around_system is None:
            return self.prefix + self._encoder.ids(f"{system}\n\n")
        return self._around_system[0] + self._encoder.ids(system) + self._around_system[1]

    @cached_property
    def to_user(self) -> list[int]:
        if not self.is_chat:
            return self._ids("\nUser: ")
        turns = [("user", _USER), ("assistant", _REPLY), ("user", _NEXT)]
        return self._ids(self._render(*turns).partition(_REPLY)[2].partition(_NEXT)[0])

    @cached_property
    def user_header(self) -> list[int]:
        """What stands before every user's text in a prompt that the template made. Empty if there is none."""
        forms = [self.prefix, self.to_user, *(self._around_system or ())[1:]]
        shared = takewhile(lambda ids: len(set(ids)) == 1, zip(*map(reversed, forms), strict=False))
        return [ids[0] for ids in shared][::-1] if self.is_chat else []

    @cached_property
    def system_header(self) -> list[int]:
        return self._around_system[0] if self._around_system else []

    @cached_property
    def _around_system(self) -> tuple[list[int], list[int]] | None:
        try:
            before, found, after = self._render(("system", _SYSTEM), user=_USER).partition(_SYSTEM)
        except Exception:  # a template with no system role raises whatever its author chose
            return None
        return (self._ids(before), self._ids(after.partition(_USER)[0])) if found else None

    def _lead(self) -> list[int]:
        """What the tokenizer puts before any text: its BOS, if it uses one."""
        marked, plain = self._tokenizer.encode("a"), self._ids("a")
        return list(marked[: marked.index(plain[0])]) if plain and plain[0] in marked else []

    def _render(self, *turns: tuple[str, str], user: str | None = None) -> str:
        messages = [{"role": role, "content": text} for role, text in [*turns, ("user", user)] if text]
        chat = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return str(chat)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
