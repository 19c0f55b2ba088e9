"""Copies documents and conversations between stores: to merge them, or to move one to another model."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from retro_mem.errors import InvalidInput, StoreError, UnknownDocument
from retro_mem.lm.adding import add_entries, entry_of
from retro_mem.lm.costs import plan_cache, require_space
from retro_mem.lm.creating import create_store
from retro_mem.lm.engine import Engine
from retro_mem.lm.reading import in_runs
from retro_mem.progress import progress_bar
from retro_mem.storage.documents import PART_TOKENS, Record, parts_of
from retro_mem.storage.draft import Draft, Shard
from retro_mem.storage.manifest import Manifest
from retro_mem.storage.pending import lock_for
from retro_mem.store import Added, Snapshot, Store
from retro_mem.store.verifying import damage_in

_ROUND_TOKENS = 1 << 24  # whose texts are in RAM at once
_Versions = dict[str, list[Record]]


def merge(target: Store, sources: Sequence[Store], engine: Callable[[], Engine], progress: bool) -> Iterator[Added]:
    """Nothing is copied if a source is damaged, or if an id has different texts. A merge that was cut off goes on."""
    seen, listed = _versions(target), [_versions(source) for source in sources]
    for source, versions in zip(sources, listed, strict=True):
        for damage in damage_in(source)[:1]:
            raise StoreError(f"{damage.problem} {damage.remedy}")
        for id, records in versions.items():
            known = seen.get(id, [])
            if _texts(known[: len(records)]) != _texts(records[: len(known)]):
                raise InvalidInput(
                    f"{source.path} has another text under the id {id!r}. Forget it in one of the stores."
                )
            seen[id] = max(known, records, key=len)
    for source, versions in zip(sources, listed, strict=True):
        held = _versions(target)
        if target.manifest.keeps_keys_like(source.manifest):
            _copy_with_keys(source, target, _missing(versions, held), progress)
        else:
            _copy_by_reading(source, target, _missing(versions, held), engine, progress)
        for id, records in versions.items():
            status = "unchanged" if len(held.get(id, ())) >= len(records) else "added"
            yield Added(id, sum(record.tokens for record in records), status)  # type: ignore[arg-type]


def reread(store: Store, engine: Engine, backend: str | None, progress: bool) -> None:
    """Builds a store of the same texts inside this one, which then takes over in one commit. `store` is closed."""
    path = store.successor_path
    store.make_folders()
    with lock_for(path):
        try:
            engine.require_same(Manifest.read(path).model, path)
        except Exception:  # there is none from an interrupted run, or none that serves
            shutil.rmtree(path, ignore_errors=True)
            create_store(engine, path, bool(store.manifest.key_dim), progress)
        with closing(Store(path)) as successor:
            successor.set_cache_budget(store.totals().cache_budget_bytes)
            if (backend := backend or store.backend()) != successor.backend():
                successor.rebuild(backend)
            done = False
            while not done:  # other processes may go on writing
                generation, versions = store.generation(), _versions(store)
                while stale := _stale(held := _versions(successor), versions):  # forgetting changes what quoted it
                    successor.forget(stale)
                _copy_by_reading(store, successor, _missing(versions, held), lambda: engine, progress)
                done = store.become(successor, generation)
        store.close()
        shutil.rmtree(path, ignore_errors=True)
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)


def _versions(store: Store) -> _Versions:
    versions: _Versions = {}
    for record in store.records():
        versions.setdefault(record.id, []).append(record)
    return versions


def _texts(records: Sequence[Record]) -> list[tuple[str | None, str]]:
    return [(record.role, record.digest) for record in records]


def _marks(records: Sequence[Record]) -> list[tuple[object, ...]]:
    return [(record.role, record.digest, record.private, record.origin, list(record.quoted)) for record in records]


def _stale(held: _Versions, versions: _Versions) -> list[str]:
    return [id for id, records in held.items() if _marks(records) != _marks(versions.get(id, [])[: len(records)])]


def _missing(versions: _Versions, held: _Versions) -> list[Record]:
    """Documents, and then turns, each oldest first, so that whatever a reply quotes comes before it."""
    missing = [record for id, records in versions.items() for record in records[len(held.get(id, ())) :]]
    return sorted(missing, key=lambda record: (record.role is not None, record.address))


def _copy_by_reading(
    source: Store, target: Store, records: list[Record], engine: Callable[[], Engine], progress: bool
) -> None:
    for run in in_runs(records, lambda record: record.tokens, _ROUND_TOKENS):
        entries = []
        for record in run:
            with suppress(UnknownDocument):
                old = source.read(lambda snapshot: _still_there(snapshot, record).entry(record))  # noqa: B023
                new = entry_of(engine(), old.id, old.text)
                entries.append(replace(old, tokens=new.tokens, starts=new.starts))
        for _ in add_entries(engine(), target, entries, progress=progress):
            pass


def _copy_with_keys(source: Store, target: Store, records: list[Record], progress: bool) -> None:
    manifest, lengths = target.manifest, [record.tokens for record in records]
    cached = plan_cache(manifest.model.channels, lengths, target.totals().cache_budget_bytes)
    require_space(target, lengths, cached)
    target.make_folders()
    with progress_bar("Merging", sum(lengths), progress) as advance:
        for run in in_runs(zip(records, cached, strict=True), lambda pair: pair[0].tokens, PART_TOKENS):
            with ExitStack() as stack:
                drafts = []
                for record, parts in run:
                    draft = Draft()
                    if record.tokens > PART_TOKENS:
                        draft = target.drafts.find(record.id, "merged")
                        stack.enter_context(target.drafts.writing(draft))
                    with suppress(UnknownDocument):
                        for part in parts_of(record.tokens * record.indexed):
                            shard = source.read(lambda s: _still_there(s, record).shard(record, part, part in parts))  # noqa: B023
                            assert shard is not None
                            draft.put(part, Shard(shard.keys[:, : manifest.shard_width].copy(), shard.cache))
                        drafts.append((source.read(lambda s: _still_there(s, record).entry(record)), draft))  # noqa: B023
                    advance(record.tokens)
                target.publish(drafts, None, lambda: source.read(lambda snapshot: snapshot.indexes.samples()))


def _still_there(store: Snapshot, record: Record) -> Snapshot:
    if not store.contents.holds(record):
        raise UnknownDocument(record.id)
    return store
