"""Seeded texts of six kinds. Prose and code come from the Python installation."""

import functools
import random
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

CJK = (
    "路由器把每个请求发送到已经缓存了相同前缀的服务器，这样可以节省大量的计算时间。"
    "今天天气很好，我们一起去公园散步吧！他说：“这个问题没有那么简单。”2026年12月25日，"
    "ルーターは、同じ接頭辞を持つサーバーへリクエストを送ります。カタカナ・ひらがな゛ー々〆"
    "라우터는 같은 접두사를 가진 서버로 요청을 보냅니다. 繁體字與簡體字混用，ＡＢＣ１２３、ｶﾞｷﾞ"
    "Маршрутизатор отправляет запрос. الموجّه يرسل الطلب ١٢٣ राउटर अनुरोध भेजता है ส่งคำขอ Tiếng Việt"
)
EMOJI = ["😀", "👍🏽", "👩\u200d👩\u200d👧", "🇯🇵", "❤\ufe0f", "1\ufe0f\u20e3", "🫩", "✨", " ", "ok", "!"]
SPACES = [*" \t\n\r\v\f\x1c\x85\xa0\u1680\u2003\u2028\u200b\u3000\ufeff▁", "\r\n", "  ", " " * 9]
FRAGMENTS = [
    *"aeZ09'\"/.,_-<=>(){}\0\x04\x7fſKǅʰ²½Ⅷ٣中ア・。，éß\ufffd",
    *"\u0301\u0323\u0338\u0345\u093c\u0958\u09c7\u09be\u1100\u1161\u11a8가\u212b\u0f73\u0344ﬁ",
    *("'s", "'T", "'re", "'LL", "'ve", "'d", "'M", "'ſ", "don't", "HTTPServer", "camelCase"),
    *("the", " the", " of the", "cat", "12345", ";\n//", "\u0301" * 35, "<0x41>", "<unk>"),
]


@functools.cache
def prose() -> str:
    """Return the language reference that Python's help shows."""
    return "\n".join(topics[name] for name in sorted(topics))


@functools.cache
def code() -> str:
    """Return the top-level modules of the standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(encoding="utf-8") for file in files)


def excerpt(rng: random.Random, source: str, longest: int) -> str:
    """Return a random stretch of source."""
    start = rng.randrange(len(source))
    return source[start : start + rng.randint(1, longest)]


def jumble(rng: random.Random, parts: list[str], most: int = 40) -> str:
    """Join random parts, now and then repeating one many times."""
    chosen = rng.choices(parts, k=rng.randint(0, most))
    return "".join(p * rng.choice((2, 3, 70, 300)) if rng.random() < 0.01 else p for p in chosen)


def code_point(rng: random.Random) -> str:
    """Return any character, with the dense low ranges favoured."""
    point = rng.randrange(rng.choice((0x80, 0x800, 0x3400, 0x10000, 0x20000, 0x110000)))
    return " " if 0xD800 <= point <= 0xDFFF else chr(point)


def generate(seed: str, count: int, tokens: list[str]) -> Iterator[str]:
    """Yield count texts, with some of a tokenizer's added tokens, whole and cut, mixed in."""
    rng = random.Random(seed)
    tokens = rng.sample(tokens, min(len(tokens), 40))
    tokens += [token[:-1] for token in tokens[:5]]

    def cjk() -> str:
        rare = "".join(chr(rng.randint(0x4E00, 0x9FFF)) for _ in range(rng.randint(0, 5)))
        return excerpt(rng, CJK, 80) + rare + excerpt(rng, CJK, 80)

    kinds: list[Callable[[], str]] = [
        lambda: excerpt(rng, prose(), 500),
        lambda: excerpt(rng, code(), 500),
        cjk,
        lambda: jumble(rng, EMOJI, 20),
        lambda: jumble(rng, SPACES + tokens[:15] + FRAGMENTS[:12]),
        lambda: "".join(code_point(rng) for _ in range(rng.randint(1, 40))),
        lambda: jumble(rng, FRAGMENTS + SPACES + tokens),
        lambda: jumble(rng, [f for f in FRAGMENTS + SPACES if f.isascii()] + [" "] * 8, 90),
    ]
    for i in range(count):
        if i % 1000 == 999:  # long enough for the prefix cache to cut it
            yield "".join(rng.choice(kinds)() + rng.choice(["", *tokens[:3]]) for _ in range(150))
        else:
            yield kinds[i % len(kinds)]()
