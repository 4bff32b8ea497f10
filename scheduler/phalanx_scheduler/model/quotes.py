"""The price of a placement, term by term. `scheduler.proto` explains each."""

from phalanx_proto.records import record


@record
class Quote:
    pool: str
    accelerator: str
    where: str = ""
    step_s: float | None = None
    length_known: bool = False
    wait_s: float = 0.0
    staging_s: float = 0.0
    switching_s: float = 0.0
    run_s: float = 0.0
    network_s: float = 0.0
    failures_s: float = 0.0
    compute_cost: float | None = None
    egress_cost: float = 0.0

    @property
    def total_s(self) -> float:
        return self.wait_s + self.staging_s + self.switching_s + self.run_s + self.network_s + self.failures_s

    @property
    def cost(self) -> float:
        """What has no price is free."""
        return (self.compute_cost or 0.0) + self.egress_cost
