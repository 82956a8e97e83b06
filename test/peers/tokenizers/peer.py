"""Time one Python tokenizer library, as main.go times ours.

Usage: peer.py LIBRARY TOKENIZER_JSON BATCHES_JSON.
"""

import ctypes
import importlib
import json
import sys
import time
import zlib
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any


def open_library(library: str, path: str) -> tuple[Callable[[str], Any], Callable[[Any], Any]]:
    """Return the library's fastest call for one text, and how to read the ids from its result."""
    module = importlib.import_module(library)
    if library == "gigatoken":
        tokenizer = module.Tokenizer.from_json(Path(path).read_bytes())
        return tokenizer.backend.encode, lambda result: result.tolist()
    tokenizer = module.Tokenizer.from_file(path)
    if library == "fastokens":
        return tokenizer.encode, lambda result: result.ids
    return (
        lambda text: tokenizer.encode_batch_fast([text], add_special_tokens=False),
        lambda result: result[0].ids,
    )


def main() -> None:
    """Print the CPU time and a checksum of the ids of each batch of texts."""
    library, tokenizer_path, batches_path = sys.argv[1:]
    encode, ids_of = open_library(library, tokenizer_path)
    results = []
    for batch in json.loads(Path(batches_path).read_bytes()):
        for text in batch:  # Python keeps the UTF-8 form, so making it is not timed
            ctypes.pythonapi.PyUnicode_AsUTF8(ctypes.py_object(text))
        start = time.process_time()
        for text in batch:
            encode(text)
        seconds = time.process_time() - start
        checksum = 0
        for text in batch:
            checksum = zlib.crc32(array("I", ids_of(encode(text))).tobytes(), checksum)
        results.append({"seconds": seconds, "checksum": checksum})
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
