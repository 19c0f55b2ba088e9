"""The catalog's tables of conversations. Each turn is kept as a document is, under the conversation's name."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from retro_mem.storage.documents import Record
from retro_mem.storage.table import Table, id_key, number_key

CHECKPOINT = "checkpoint"  # the file, in a reply's folder, from which a conversation resumes


@dataclass
class Conversation:
    """`revision` changes whenever it does. `characters` counts its transcript."""

    id: str
    revision: int
    characters: int = 0
    checkpoint_folder: int | None = None
    withdrawn: tuple[int, int] = (0, 0)
    """Replies between these addresses may repeat a forgotten document, so the model never reads them again."""

    def withholds(self, turn: Record) -> bool:
        return turn.role == "assistant" and self.withdrawn[0] <= turn.address < self.withdrawn[1]


def speaker(role: str, first: bool) -> str:
    """What stands before a turn in the transcript."""
    return f"{role.capitalize()}: " if first else f"\n\n{role.capitalize()}: "


class Conversations:
    def __init__(self, table: Table) -> None:
        self._heads = table / "conversations"  # by name
        self._turns = table / "turns"  # by name and address
        self._quotes = table / "quotes"  # the conversation's name, by the id quoted and the reply's address

    def get(self, name: str) -> Conversation | None:
        fields = self._heads.get_json(id_key(name))
        return None if fields is None else Conversation(**fields)

    def addresses(self, name: str) -> list[int]:
        """Of each turn, oldest first."""
        return [int.from_bytes(key, "big") for key, _ in self._turns.scan(id_key(name))]

    def add(self, turn: Record, characters: int, checkpoint: bool, withheld: bool) -> None:
        """`characters` is the length of the turn's text. With `checkpoint`, its folder has the one that counts."""
        conversation = self.get(turn.id) or Conversation(turn.id, revision=turn.address)
        conversation.characters = turn.offset + characters
        if checkpoint:
            conversation.checkpoint_folder = turn.folder
        if withheld:
            conversation.withdrawn = conversation.withdrawn[0] or turn.address, turn.address + 1
        self._put(conversation)
        self._turns.put(id_key(turn.id) + number_key(turn.address), b"")
        self.requote(turn, turn.quoted)

    def quoting(self, id: str) -> list[int]:
        """The addresses of the replies that drew on an id."""
        return [int.from_bytes(key, "big") for key, _ in self._quotes.scan(id_key(id))]

    def requote(self, turn: Record, quoted: Sequence[str]) -> None:
        for id in turn.quoted:
            self._quotes.delete(id_key(id) + number_key(turn.address))
        for id in quoted:
            self._quotes.put_json(id_key(id) + number_key(turn.address), turn.id)

    def remove(self, turn: Record) -> None:
        """For each turn of a conversation that is being forgotten."""
        self._heads.delete(id_key(turn.id))
        self._turns.delete(id_key(turn.id) + number_key(turn.address))
        self.requote(turn, [])

    def withdraw(self, id: str, next_address: int) -> list[Conversation]:
        """Has each conversation that quoted a document drop its checkpoint, and its replies from that one on.

        Returns them as they were.
        """
        first: dict[str, int] = {}
        for address, name in self._quotes.scan(id_key(id)):
            first.setdefault(json.loads(name), int.from_bytes(address, "big"))
        before = [conversation for name in first if (conversation := self.get(name))]
        for old in before:
            start = min(first[old.id], old.withdrawn[0]) if old.withdrawn[1] else first[old.id]
            self._put(Conversation(old.id, old.revision, old.characters, None, (start, next_address)))
        return before

    def _put(self, conversation: Conversation) -> None:
        conversation.revision += 1
        self._heads.put_json(id_key(conversation.id), asdict(conversation))
