"""Writes the tiny store that every later release must open. Run it once for each new format, and keep the old ones."""

import shutil
import tempfile
from pathlib import Path

from common import SMALL_MODEL

from retro_mem import Memory
from retro_mem.storage.manifest import FORMAT


def main():
    goods = ["apples", "barley", "candles", "eels", "flax", "honey", "lamp oil", "nails"]
    days = [f"On day {day} the market sold {'walnuts' if day == 17 else goods[day % 8]}." for day in range(1, 31)]
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        # The budget caches the last texts only, and forgetting one leaves dead rows in the logs.
        with Memory(store, SMALL_MODEL, dtype="float32", cache_bytes=400_000) as memory:
            memory.add(" ".join(days), id="almanac")
            memory.add("This one is forgotten.", id="gone")
            memory.add("The café opens at seven.", id="café")
            memory.forget("gone")
            memory.chat("talk").say("My goat is called Pim.", max_new_tokens=4)
        (store / "catalog.lmdb-lock").unlink()
        shutil.make_archive(str(Path(__file__).parent.parent / "tests" / "fixtures" / f"format-{FORMAT}"), "zip", store)


if __name__ == "__main__":
    main()
