"""Measure our tokenizer against its peers, and print a Markdown table.

Usage: compare.py WORK_FOLDER PARITY_FOLDER [FAMILY...]

Every library runs in a new process that is pinned to one core, and is timed by CPU time. It first
encodes other text of the same kind, as a server that has been up for a moment has. It then sees
each measured text once, one call per text. Its ids must equal those of Hugging Face's tokenizers.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import corpora
import families
from tokenizers import Tokenizer

SIZES = (1_000, 10_000, 100_000)
BATCH_BYTES = 1_200_000
ROUNDS = 5
PEERS = [p for p in ("tokenizers", "fastokens", "gigatoken") if importlib.util.find_spec(p)]
ONE_THREAD = {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1", "GOMAXPROCS": "1"}

Run = list[dict[str, Any]]


def cut_batches(corpus: str, tokenizer: Tokenizer) -> list[list[str]]:
    """Return a batch to warm up with and one for each size, all from different parts of corpus."""
    sample = corpus[:200_000]
    per_token = len(sample) / len(tokenizer.encode(sample))
    per_batch = BATCH_BYTES * len(sample) / len(sample.encode())
    batches, start = [], 0
    for tokens in (SIZES[1], *SIZES):
        length = round(tokens * per_token)
        end = start + length * max(1, round(per_batch / length))
        if end > len(corpus):
            raise SystemExit("a corpus is too short")
        batches.append([corpus[i : i + length] for i in range(start, end, length)])
        start = end
    return batches


def run(folder: Path, library: str, tokenizer: Path) -> Run | None:
    """Return a library's result for each batch, or None if it cannot run this tokenizer."""
    peer = [sys.executable, str(Path(__file__).with_name("peer.py")), library]
    command = [str(folder / "ours")] if library == "kvrouter" else peer
    command += [str(tokenizer), str(folder / "batches.json")]
    done = subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, check=False)
    if done.returncode == 0:
        results: Run = json.loads(done.stdout)
        return results
    if library in ("kvrouter", "tokenizers"):
        raise SystemExit(done.stderr.decode())
    print(library, "failed:", *done.stderr.decode().splitlines()[-1:], file=sys.stderr)
    return None


def print_row(*cells: str) -> None:
    """Print a row of a Markdown table."""
    print("|", " | ".join(cells), "|", flush=True)


def compare(folder: Path, family: str, path: Path) -> None:
    """Print the rows of one family."""
    tokenizer = Tokenizer.from_file(str(path))
    labels = [(kind, size) for kind in corpora.KINDS for size in (0, *SIZES)]
    batches = [b for k in corpora.KINDS for b in cut_batches(corpora.load(folder, k), tokenizer)]
    (folder / "batches.json").write_text(json.dumps(batches), encoding="utf-8")
    runs: dict[str, list[Run]] = {library: [] for library in ("kvrouter", *PEERS)}
    for round_number in range(ROUNDS):
        for library, results in runs.items():
            slow = library == "tokenizers" and round_number > 0
            if not slow and (result := run(folder, library, path)):
                results.append(result)
    for i, (kind, size) in enumerate(labels):
        megabytes = sum(len(text.encode()) for text in batches[i]) / 1e6
        expected = runs["tokenizers"][0][i]["checksum"]
        if any(r[i]["checksum"] != expected for r in runs["kvrouter"]):
            raise SystemExit(f"our ids differ from Hugging Face's: {family}, {kind}")
        cells, ours = [], 0.0
        for results in runs.values():
            if not results or results[0][i]["checksum"] != expected:
                cells.append("other ids" if results else "fails")
                continue
            speed = megabytes / statistics.median(r[i]["seconds"] for r in results)
            cells.append(f"{speed:.1f} ({ours / speed:.2f}x)" if ours else f"{speed:.0f}")
            ours = ours or speed
        print_row(family, kind, f"{size:,}" if size else "warm-up", *cells)


def main() -> None:
    """Compare the families named on the command line, or four common ones."""
    folder, parity_folder = Path(sys.argv[1]), Path(sys.argv[2])
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("MB per CPU second on one core, and in brackets how many times as fast kvrouter is.\n")
    print_row("Tokenizer", "Text", "Tokens", "kvrouter", *PEERS)
    print_row(*["---"] * (4 + len(PEERS)))
    for family in sys.argv[3:] or ["qwen3", "llama3_1", "gptoss", "deepseek_v3"]:
        compare(folder, family, families.fetch(parity_folder, family))


if __name__ == "__main__":
    main()
