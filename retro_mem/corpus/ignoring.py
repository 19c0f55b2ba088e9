"""What git would ignore."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX
_LINE = re.compile(r"(!?)((?:\\.|[^\\])*?)(/?) *")


@dataclass(frozen=True)
class _Pattern:
    base: str
    matcher: glob.WcMatcher[str]
    ignores: bool
    folders_only: bool


@dataclass(frozen=True)
class Rules:
    """Those for the entries of one folder. Later patterns overrule earlier ones."""

    patterns: tuple[_Pattern, ...] = ()

    @staticmethod
    def at(folder: Path) -> "Rules":
        """With those of the repository around it. A folder that they ignore is wanted all the same, and whole."""
        root = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
        rules = Rules().inside(root)
        for part in folder.relative_to(root).parts:
            if rules.ignore(root := root / part, is_folder=True):
                return Rules().inside(folder)
            rules = rules.inside(root)
        return rules

    def inside(self, folder: Path) -> "Rules":
        """A file of rules that cannot be read is an error, since it may keep secrets out."""
        files, patterns = [folder / ".gitignore"], list(self.patterns)
        for file in filter(Path.is_file, [*_repository_files(folder), *files] if (folder / ".git").exists() else files):
            for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
                if (match := _LINE.fullmatch(line)) and match[2] and not line.startswith("#"):
                    shape = match[2].removeprefix("/") if "/" in match[2] else f"**/{match[2]}"
                    base = folder.as_posix().removesuffix("/") + "/"
                    patterns.append(_Pattern(base, glob.compile(shape, flags=_FLAGS), not match[1], bool(match[3])))
        return Rules(tuple(patterns))

    def ignore(self, path: Path, is_folder: bool) -> bool:
        name = path.as_posix()
        for pattern in reversed(self.patterns):
            if is_folder >= pattern.folders_only and pattern.matcher.match(name.removeprefix(pattern.base)):
                return pattern.ignores
        return False


def _repository_files(root: Path) -> list[Path]:
    """The user's list and the repository's own. Git says where they are, and runs no hook to do so."""
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    questions = {
        ("config", "--path", "core.excludesFile"): settings / "git" / "ignore",
        ("rev-parse", "--git-path", "info/exclude"): root / ".git" / "info" / "exclude",
    }
    git, files = shutil.which("git"), []
    for question, usual in questions.items():
        said = subprocess.run([git, "-C", root, *question], capture_output=True).stdout.strip() if git else b""
        files.append(root / os.fsdecode(said) if said else usual)
    return files
