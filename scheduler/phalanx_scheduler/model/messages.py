"""A message tells an owner what has become of a job. It is stored until its receiver has taken it."""

from dataclasses import dataclass
from enum import StrEnum


class Receiver(StrEnum):
    WEBHOOK = "webhook"
    SMTP = "smtp"


@dataclass(frozen=True, slots=True)
class Message:
    at: float
    job_id: int
    name: str
    owner: str
    to: str
    event: str
    headline: str
    reason: str  # A webhook's readers may be anyone, so only mail has this.
    public_reason: str
