"""Record in vllm.jsonl the prompt that a real vLLM server makes of each request.

    python capture.py URL

Start the server with --enable-scale-out, --trust-request-chat-template, a tool parser,
--chat-template strings.jinja, and a tokenizer that wraps a text in <|im_start|> and <|im_end|>.
"""

import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent


def call(path: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(sys.argv[1] + path, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        request, timeout=60
    ) as reply:
        return json.load(reply)


def main() -> None:
    model = {"model": call("/v1/models")["data"][0]["id"]}
    rows = [json.loads(line) for line in (HERE / "vllm.jsonl").read_text().splitlines()]
    for row in rows:
        body = row["request"] | model
        if row["endpoint"] == "/v1/chat/completions":
            body["chat_template"] = (HERE / f"{row['template']}.jinja").read_text()
        reply = call(row["endpoint"] + "/render", body)
        tokens = (reply[0] if isinstance(reply, list) else reply)["token_ids"]
        row["prompt"] = call("/detokenize", model | {"tokens": tokens})["prompt"]
    (HERE / "vllm.jsonl").write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    )


if __name__ == "__main__":
    main()
