"""Checks the dependencies' licences and number, and writes the notices that a binary needs.

python3 scripts/dependencies.py check
python3 scripts/dependencies.py notices pinframe-python > LICENSE-THIRD-PARTY
"""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Each of these allows use in closed programs, and asks for no more than a notice.
ALLOWED = {
    "0BSD",
    "Apache-2.0",
    "Apache-2.0 WITH LLVM-exception",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CC0-1.0",
    "ISC",
    "MIT",
    "Unicode-3.0",
    "Zlib",
}

# What the library adds to arrow-rs's own crates without any feature. A new name needs a reason.
DEFAULT_CRATES = {
    "cudarc": "calls the driver",
    "futures-core": "has the trait of the async streams",
    "parking_lot": "has locks that a panic does not poison",
    "rayon": "runs the threads that copy and pack",
    "smallvec": "keeps small transfers from allocating",
    "tracing": "takes the warnings and spans",
}
MOST_DEFAULT_CRATES = 43

NOTICE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice|unlicense", re.IGNORECASE)
PREFACE = """\
This build of pinframe contains the crates below. Each text follows the crates that it comes from.

The build also contains Rust's standard library, which is copyright The Rust Project Contributors,
under MIT OR Apache-2.0. If Zig linked it, it contains Zig's compiler runtime, which is copyright
Zig contributors, under MIT."""


@dataclass(frozen=True, order=True)
class Crate:
    name: str
    version: str
    licence: str
    authors: tuple[str, ...]
    folder: Path

    def __str__(self) -> str:
        return f"{self.name} {self.version} ({self.licence or 'no licence stated'})"


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


@cache
def foreign_crates() -> dict[tuple[str, str], Crate]:
    """Returns the crates of the lock file that are not ours, by name and version."""
    metadata = output_of(
        *("cargo", "metadata", "--locked", "--all-features", "--format-version=1"),
        "--filter-platform=host-tuple",
    )
    return {
        (it["name"], it["version"]): Crate(
            it["name"],
            it["version"],
            it["license"] or "",
            tuple(it["authors"]),
            Path(it["manifest_path"]).parent,
        )
        for it in json.loads(metadata)["packages"]
        if it["source"]
    }


def tree(*arguments: str) -> set[Crate]:
    """Returns the foreign crates that `cargo tree` lists."""
    lines = output_of("cargo", "tree", "--locked", "--color=never", "--prefix=none", *arguments)
    keys = re.findall(r"^(\S+) v(\S+)", lines, re.MULTILINE)
    return {foreign_crates()[key] for key in keys if not key[0].startswith("pinframe")}


def is_allowed(expression: str) -> bool:
    """Evaluates an SPDX expression. Older crates write a slash for OR."""
    while group := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(group[0], "MIT" if is_allowed(group[1]) else "refused")
    return any(
        all(name.strip() in ALLOWED for name in choice.split(" AND "))
        for choice in re.split(r" OR |/", expression)
    )


def check() -> None:
    everything = tree("--workspace", "--all-features", "--edges=normal,build")
    faults = [f"{it} has no allowed licence" for it in everything if not is_allowed(it.licence)]

    library = ("--package=pinframe", "--edges=normal")
    default = tree(*library)
    direct = {it.name for it in tree(*library, "--depth=1")}
    arrow = next(it for it in default if it.name == "arrow-array")
    of_arrow = {it.name for it in tree(f"--package=arrow-array@{arrow.version}", "--edges=normal")}
    for name in direct - of_arrow - DEFAULT_CRATES.keys():
        faults.append(f"the default build has {name}, for which DEFAULT_CRATES gives no reason")
    if len(default) > MOST_DEFAULT_CRATES:
        faults.append(f"the default build has {len(default)} crates, over {MOST_DEFAULT_CRATES}")

    if faults:
        sys.exit("\n".join(sorted(faults)))
    print(f"All features together use {len(everything)} crates, and each has an allowed licence.")
    print(f"The default build has {len(default)} crates.")


def notices_of(crate: Crate) -> list[str]:
    """Returns a crate's licence files, also those of the C code that it bundles."""
    files = [it for it in crate.folder.rglob("*") if NOTICE_FILE.match(it.name) and it.is_file()]
    texts = [it.read_text(errors="replace").strip() for it in sorted(files) if it.suffix != ".rs"]
    # Zstandard offers the GPL as an alternative. We take its BSD licence.
    texts = [it for it in texts if not it.startswith("GNU GENERAL PUBLIC LICENSE")]
    if texts:
        return texts
    authors = ", ".join(crate.authors) or f"the authors of {crate.name}"
    return [
        f"Copyright {authors}.\nThe crate has no licence file. It is under the standard terms of "
        f"{crate.licence},\nwhich this file gives in full for other crates."
    ]


def notices(package: str) -> None:
    users: dict[str, list[Crate]] = {}
    for crate in sorted(tree(f"--package={package}", "--edges=normal,no-proc-macro")):
        for text in dict.fromkeys(notices_of(crate)):
            users.setdefault(text, []).append(crate)
    print(PREFACE)
    for text, crates in users.items():
        print("", "=" * 80, *crates, "-" * 80, text, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="check the licences, and the default build's crates")
    commands.add_parser("notices", help="print the notices of a package").add_argument("package")
    arguments = parser.parse_args()
    if arguments.command == "check":
        check()
    else:
        notices(arguments.package)


if __name__ == "__main__":
    main()
