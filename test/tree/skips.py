"""Fail CI for a test that was skipped in one step and ran in none.

`skips.py record FOLDER go test ...` runs Go tests and keeps their results in FOLDER.
`skips.py check FOLDER LIST` reads those, and the JUnit files that pytest and Node left there.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

MODULE = "github.com/kvrouter/kvrouter/"


def record(folder: Path, command: list[str]) -> int:
    """Print each package's result, and the output of each test that did not pass."""
    output: defaultdict[str, list[str]] = defaultdict(list)
    with (
        subprocess.Popen([*command, "-json"], stdout=subprocess.PIPE, text=True) as go,
        (folder / f"go-{os.getpid()}.jsonl").open("a") as results,
    ):
        for line in go.stdout or []:
            event = json.loads(line)
            if "Test" not in event:
                print(event.get("Output", ""), end="", flush=True)
                continue
            name = f"{event['Package'].removeprefix(MODULE)}.{event['Test']}"
            output[name].append(event.get("Output", ""))
            if event["Action"] in ("pass", "skip"):
                del output[name]
                print(json.dumps([name, event["Action"] == "skip"]), file=results)
    for lines in output.values():  # these failed, or were cut off by a panic or a timeout
        print("".join(lines), end="")
    return go.returncode


def outcomes(folder: Path) -> Iterator[tuple[str, bool]]:
    """Yield each test's name, and whether it was skipped."""
    for path in folder.glob("*.jsonl"):
        yield from map(json.loads, path.read_text().splitlines())
    for path in folder.glob("*.xml"):
        for case in ElementTree.parse(path).iter("testcase"):
            yield f"{case.get('classname')}.{case.get('name')}", case.find("skipped") is not None


def check(folder: Path, allowed_list: Path) -> int:
    results = list(outcomes(folder))
    names = {name for name, _ in results}
    never_ran = names - {name for name, skipped in results if not skipped}
    faults = [] if results else [f"{folder} has no results"]
    for line in allowed_list.read_text().splitlines():
        if not line or line.startswith("#"):
            continue
        pattern, _, reason = line.partition(" ")
        matches = {name for name in names if fnmatchcase(name, pattern)}
        if not reason.strip():
            faults.append(f"{allowed_list} gives no reason for {pattern}")
        if not matches:
            faults.append(f"{allowed_list} lists {pattern}, and there is no such test")
        never_ran -= matches
    faults += [f"{name} was skipped, and is not in {allowed_list}" for name in sorted(never_ran)]
    print("\n".join(faults) or f"{len(names)} tests, and none was skipped without a reason")
    return 1 if faults else 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", results_folder, *go_test]:
            sys.exit(record(Path(results_folder), go_test))
        case ["check", results_folder, list_file]:
            sys.exit(check(Path(results_folder), Path(list_file)))
        case _:
            sys.exit(__doc__)
