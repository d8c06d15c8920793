"""Writes THIRD-PARTY-NOTICES.md from the licence files of the crates in the binary."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TARGET = "x86_64-unknown-linux-gnu"
LICENCE_FILE = re.compile(r"(licen[sc]e|copying|notice|unlicense)", re.IGNORECASE)
# Build dependencies whose C or C++ ends up in the binary.
VENDORED = {"zeromq-src"}
INTRODUCTION = """# Third-party notices

The `moriio-proxy` binary contains the software below. `tools/notices.py` writes this file.

It links libzmq 4.3.4 statically and unmodified. libzmq is under the GNU LGPL version 3, with an
exception that allows static linking under terms of the user's choice. Its source is in the
`zeromq-src` crate.

The released wheel and archive also link LLVM's libc++, libc++abi and libunwind statically. They are
under the Apache License 2.0 with LLVM's exceptions.

Where a crate offers the Apache License 2.0, it is used under that licence, which is in `LICENSE`.
"""


def cargo(*args: str) -> str:
    return subprocess.check_output(["cargo", *args, "--locked"], cwd=ROOT, text=True)


def linked_crates() -> list[dict[str, Any]]:
    edges = ("--edges", "normal,no-proc-macro")
    tree = cargo("tree", *edges, "--prefix", "none", "--target", TARGET)
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()[1:]}
    metadata = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={TARGET}"))
    return [
        crate
        for crate in sorted(metadata["packages"], key=lambda crate: crate["id"].split("#")[-1])
        if (crate["name"], f"v{crate['version']}") in linked or crate["name"] in VENDORED
    ]


def notices(crate: dict[str, Any]) -> list[str]:
    folder, licence = Path(crate["manifest_path"]).parent, crate["license"] or ""
    files = [path for path in sorted(folder.iterdir()) if LICENCE_FILE.match(path.name)]
    if "Apache-2.0" in licence and " AND " not in licence:
        files = [path for path in files if path.name.upper().startswith("NOTICE")]
    if crate["name"] in VENDORED:
        files += sorted(folder.glob("vendor/COPYING*"))
    return [path.read_text(errors="replace").strip() for path in files if path.is_file()]


def main() -> None:
    rows = ["| Crate | Licence |", "|---|---|"]
    holders: dict[str, list[str]] = {}
    for crate in linked_crates():
        rows.append(f"| {crate['name']} {crate['version']} | {crate['license']} |")
        for text in notices(crate):
            holders.setdefault(text, []).append(crate["name"])
    texts = [f"## {', '.join(names)}\n\n````\n{text}\n````\n" for text, names in holders.items()]
    (ROOT / "THIRD-PARTY-NOTICES.md").write_text("\n".join([INTRODUCTION, *rows, "", *texts]))


if __name__ == "__main__":
    main()
