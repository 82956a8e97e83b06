"""Ask kvrouter where a prompt should go, book it there, or send it to a worker of your choice."""

from kvrouter._async import AsyncClient, AsyncReservation
from kvrouter._rollouts import AliasTarget, Canary, Lora, SideTotals
from kvrouter._sync import Client, Reservation
from kvrouter._types import Candidate, Choice, Problem, Question, RouterError, Worker, WorkerAddress
from kvrouter._wire import pin

__all__ = [
    "AliasTarget",
    "AsyncClient",
    "AsyncReservation",
    "Canary",
    "Candidate",
    "Choice",
    "Client",
    "Lora",
    "Problem",
    "Question",
    "Reservation",
    "RouterError",
    "SideTotals",
    "Worker",
    "WorkerAddress",
    "pin",
]
