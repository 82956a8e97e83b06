"""What a release of the client offered stays. `make pin` adds today's names to the list."""

import inspect
import os
from pathlib import Path

import kvrouter

RELEASED = Path(__file__).with_name("released-api.txt")


def parameters(path, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name != "self":
            yield f"{path}({parameter.name} at {place})"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{path}({parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"{path}({parameter.name} is optional)"


def surface():
    for name in kvrouter.__all__:
        value = getattr(kvrouter, name)
        yield name
        if inspect.isfunction(value):
            yield from parameters(name, value)
            continue
        for cls in (each for each in value.__mro__ if each.__module__.startswith("kvrouter")):
            for member in [*inspect.get_annotations(cls), *vars(cls)]:
                if member.startswith("_") and member != "__init__":
                    continue
                yield f"{name}.{member}"
                if inspect.isfunction(method := getattr(value, member, None)):
                    yield from parameters(f"{name}.{member}", method)


def test_every_released_name_and_parameter_remains():
    released, current = set(RELEASED.read_text().splitlines()), set(surface())
    if os.environ.get("KVROUTER_PIN"):
        RELEASED.write_text("\n".join(sorted(released | current)) + "\n")
    assert released
    assert sorted(released - current) == []
