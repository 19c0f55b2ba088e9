"""Brings a store into step with some documents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from retro_mem.corpus.changes import Change, Changes
from retro_mem.lm.adding import add_entries, added_of, entry_of
from retro_mem.lm.engine import Engine
from retro_mem.lm.reading import Reader
from retro_mem.store import Added, Store


@dataclass(frozen=True)
class Intake:
    """The model is loaded only if there is something to read. `backend` and `cache_bytes` are set on the way."""

    store: Store
    engine: Callable[[], Engine]
    read: Reader
    backend: str | None
    cache_bytes: int | None
    progress: bool

    def run(self, changes: Changes, on_added: Callable[[Added], object] | None) -> list[Added]:
        """Returns the results in the order given, then what was forgotten and what failed."""
        results, report = list[Added](), on_added or (lambda _: None)
        for batch in changes.rounds():
            done = {}
            for added in self._round(batch):
                done[added.id] = added
                report(added)
            results += [done[change.document.id] for change in batch]
        gone = self.store.forget_unchanged(changes.gone())
        for added in [Added(record.id, record.tokens, "forgotten") for record in gone] + changes.failed:
            results.append(added)
            report(added)
        return results

    def _round(self, batch: list[Change]) -> Iterator[Added]:
        yield from (change.foreseen for change in batch if change.foreseen.status == "unchanged")
        unread = [change.document for change in batch if not change.same_text]
        if renamed := [change for change in batch if change.foreseen.status == "renamed"]:
            moves = [(change.old, change.document.id, change.document.origin) for change in renamed if change.old]
            for change, moved in zip(renamed, self.store.rename(moves), strict=True):
                if moved:
                    yield change.foreseen
                else:
                    unread.append(change.document)
        if unread:
            engine = self.engine()
            entries = [entry_of(engine, one.id, one.text, origin=one.origin) for one in unread]
            arguments = self.cache_bytes, self.progress, self._use_backend, self.read
            yield from (added_of(*result) for result in add_entries(engine, self.store, entries, *arguments))
        else:
            self._use_backend()
            if self.cache_bytes is not None:
                self.store.set_cache_budget(self.cache_bytes)

    def _use_backend(self) -> None:
        if self.backend not in (None, self.store.backend()):
            self.store.rebuild(self.backend)
