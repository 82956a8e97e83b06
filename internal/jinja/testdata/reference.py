"""Render templates in transformers' Jinja environment, for the Go tests to compare with.

    python reference.py > constructs.jsonl    the lines of constructs.txt, where ⏎ is a newline
    python reference.py COUNT                 seeded random templates

Each line of output is [template, text], with null for text where Python raises.
"""

import copy
import datetime
import json
import random
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

HERE = Path(__file__).parent
NOW = datetime.datetime(2026, 12, 25, 9, 5, 7)  # noqa: DTZ001 - transformers' clock has no zone
VARIABLES = json.loads((HERE / "variables.json").read_text())

ATOMS = [
    *VARIABLES,
    "missing",
    "0",
    "1",
    "2",
    "3",
    "(-1)",
    "0.5",
    "' '",
    "'l'",
    "'a'",
    "'role'",
    "none",
    "true",
]
ATOMS += [
    "'%s'",
    "'%5d'",
    "'%.1f'",
    "'{}'",
    "'{:>4}'",
    "'{0:.2f}'",
    "(1, 'a')",
    "range(3)",
    "(q|safe)",
    "a",
    "b",
]
ARGUMENTS = [atom for atom in ATOMS if atom != "big"]  # as a count it would never finish
OPERATORS = "+ + - * / // % ~ == != < <= > >= in and or".split() + ["not in"]
FILTERS = """abs attr batch capitalize center count default escape first float format groupby indent int
    items join last length list lower map max min reject rejectattr replace reverse round safe select selectattr
    slice string sum title tojson trim truncate unique upper urlencode wordcount""".split()
TESTS = """boolean callable defined divisibleby eq escaped even false float ge in integer iterable lower lt mapping ne
    none number odd sequence string true undefined upper""".split()
METHODS = """capitalize center copy count endswith find format get index isalnum isalpha isdigit islower isspace
    istitle isupper items join keys ljust lower lstrip partition removeprefix replace rfind rpartition rsplit rstrip
    split startswith strip title upper values zfill""".split()


def expression(rng: random.Random, depth: int) -> str:
    if depth == 0:
        return rng.choice(ATOMS)
    x, y, z = (expression(rng, rng.randrange(d)) for d in (depth, depth, 1))
    args = ", ".join(rng.choices(ARGUMENTS, k=rng.choice([0, 0, 0, 1, 1, 2])))
    flag = rng.choice(
        ["", "true", "0"]
    )  # versions of Python differ on what else may stand for a boolean
    bounds = ":".join(rng.choices(["", "", "1", "-1", "2", "-2", "9", "i"], k=rng.choice([2, 3])))
    return rng.choice(
        [
            f"({x} {rng.choice(OPERATORS)} {y})",
            f"({x} {rng.choice(OPERATORS)} {y} {rng.choice(OPERATORS)} {z})",
            f"({x}|{rng.choice(FILTERS)}({args}))",
            f"({x}|{rng.choice(FILTERS)}({args})|list)",
            f"({x}|{rng.choice(['map', 'select'])}('{rng.choice(FILTERS + TESTS)}')|list)",
            rng.choice([f"({x}|sort({flag}))", f"({x}|dictsort({flag}))", f"q.splitlines({flag})"]),
            f"({x} is {rng.choice(TESTS)}({args}))",
            f"{rng.choice([x, 's', 'u', 'q', '(q|safe)'])}.{rng.choice(METHODS)}({args})",
            rng.choice(
                [
                    f"{x}[{y}]",
                    f"[{x}, i][0][{bounds}]",
                    f"{rng.choice('sluw')}[{bounds}]",
                    f"{x}.role",
                ]
            ),
            rng.choice([f"({x} if {y} else {z})", f"({x} if {y})", f"(not {x})", f"(-{x})"]),
            rng.choice([f"[{x}, {y}]", f"{{{x}: {y}}}", f"({x},)"]),
        ]
    )


def block(rng: random.Random, depth: int) -> str:
    """Return statements that exercise scopes and whitespace control."""

    def tag(code: str) -> str:
        return (
            "{%"
            + rng.choice(["", "", "-", "+"])
            + f" {code} "
            + rng.choice(["", "", "-", "+"])
            + "%}"
        )

    def statement() -> str:
        name, other = rng.choices(["a", "b", "i", "s"], k=2)
        simple = [
            rng.choice([" ", "\n", "\n  ", "x", " \t\n", "\r\n", "\u00a0", "{# c #}", "{#- c -#}"]),
            rng.choice([" ", "\n", "\n  ", "{{ m() if m }}", "{{- loop.index if loop -}}"]),
            f"{{{{ {name} }}}}",
            tag(f"set {name} = {other} ~ {rng.randrange(9)}"),
        ]
        if depth == 0 or rng.random() < 0.6:
            return rng.choice(simple)
        body, otherwise = block(rng, depth - 1), block(rng, 0)
        stop = rng.choice(["", "", tag("break"), tag("continue")])
        return rng.choice(
            [
                tag(f"if {rng.choice(['t', 'f', name])}")
                + body
                + tag("else")
                + otherwise
                + tag("endif"),
                tag("if f") + otherwise + tag(f"elif {name}") + body + tag("endif"),
                tag(f"for {name} in [1, 2]") + body + stop + tag("endfor"),
                tag(f"for {name} in [0, 2] if {other}")
                + body
                + stop
                + tag("else")
                + otherwise
                + tag("endfor"),
                tag(f"macro m({name}={other})") + body + tag("endmacro"),
                tag(f"set {name}") + body + tag("endset"),
                tag(f"with {name} = {other}") + body + tag("endwith"),
                tag("filter upper") + body + tag("endfilter"),
            ]
        )

    return "".join(statement() for _ in range(rng.randrange(1, 6)))


def templates() -> Iterator[str]:
    if len(sys.argv) == 1:
        for line in (HERE / "constructs.txt").read_text().splitlines():
            yield line.replace("⏎", "\n")
        return
    rng = random.Random(1)
    for i in range(int(sys.argv[1])):
        yield (
            block(rng, 2)
            if i % 4 == 0
            else "{{ [" + expression(rng, rng.choice([1, 1, 2, 3])) + "] }}"
        )


def render(source: str) -> str | None:
    try:
        variables = copy.deepcopy(VARIABLES)  # `list | indent` changes the list before it fails
        return str(_compile_jinja_template(source).render(**variables, strftime_now=NOW.strftime))
    except Exception:  # noqa: BLE001 - every kind of failure is the same answer
        return None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for template in templates():
        print(json.dumps([template, render(template)], ensure_ascii=False))
