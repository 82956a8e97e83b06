"""Adapters, canaries and aliases: their types, and their calls without the I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from kvrouter._types import Problem

LORAS = "/v1/loras"
ALIASES = "/v1/aliases"


@dataclass(frozen=True)
class SideTotals:
    """What one side has served, over all replicas. A mean of no requests is None."""

    requests: int
    errors: int
    mean_first_token_seconds: float | None
    mean_duration_seconds: float | None


@dataclass(frozen=True)
class Canary:
    """A version that gets a share of its adapter's conversations. Only loras() gives totals."""

    digest: str
    uri: str
    percent: float
    current_totals: SideTotals | None
    canary_totals: SideTotals | None


@dataclass(frozen=True)
class Lora:
    """An adapter, at its current version."""

    name: str
    digest: str
    uri: str
    base_model: str
    min_workers: int
    canary: Canary | None
    problem: Problem | None


@dataclass(frozen=True)
class AliasTarget:
    """A base model or an adapter, and its part in an alias."""

    model: str
    weight: float
    served: bool
    totals: SideTotals | None


def path(collection: str, name: str, action: str = "") -> str:
    return f"{collection}/{quote(name, safe='')}{action}"


def lora_body(
    name: str, uri: str, base_model: str, canary_percent: float | None, min_workers: int | None
) -> dict[str, Any]:
    body = {"lora_name": name, "source": {"uri": uri}, "base_model": base_model}
    options = {"canary_percent": canary_percent, "min_workers": min_workers}
    return body | {key: value for key, value in options.items() if value is not None}


def alias_body(name: str, weights: Mapping[str, float]) -> dict[str, Any]:
    return {"name": name, "targets": [{"model": m, "weight": w} for m, w in weights.items()]}


def lora(data: Mapping[str, Any]) -> Lora:
    canary, problem = data.get("canary"), data.get("problem")
    return Lora(
        name=data["lora_name"],
        digest=data["digest"],
        uri=data["source"]["uri"],
        base_model=data["base_model"],
        min_workers=data.get("min_workers", 0),
        canary=_canary(canary) if canary else None,
        problem=Problem(problem["kind"], problem["cause"], problem["fix"]) if problem else None,
    )


def _canary(data: Mapping[str, Any]) -> Canary:
    return Canary(
        digest=data["version"]["digest"],
        uri=data["version"]["source"]["uri"],
        percent=data["percent"],
        current_totals=_totals(data["current_totals"]),
        canary_totals=_totals(data["canary_totals"]),
    )


def _totals(data: Mapping[str, Any] | None) -> SideTotals | None:
    if data is None:
        return None
    served, streamed = data["requests"] - data["errors"], data["first_tokens"]
    return SideTotals(
        requests=int(data["requests"]),
        errors=int(data["errors"]),
        mean_first_token_seconds=data["first_token_seconds_sum"] / streamed if streamed else None,
        mean_duration_seconds=data["duration_seconds_sum"] / served if served else None,
    )


def aliases(data: Mapping[str, Any]) -> dict[str, list[AliasTarget]]:
    return {
        alias["name"]: [
            AliasTarget(each["model"], each["weight"], each["served"], _totals(each["totals"]))
            for each in alias["targets"]
        ]
        for alias in data["aliases"]
    }
