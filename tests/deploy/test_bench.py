"""The table that `make bench` prints. Nothing is measured here."""

from benchmarks.peers import rows, table
from benchmarks.peers.rows import Rival, Row
from benchmarks.peers.work import TrialError


def test_a_line_says_whether_the_target_is_met_and_whether_a_peer_wins():
    rivals = (Rival("Slurm", "srun", lambda: 0.03, 0.5), Rival("HyperQueue", "hq", lambda: 0.005))
    times = table.measure(Row("start", "Start", lambda: 0.01, rivals), absent=())
    rates = table.measure(Row("rate", "Rate", lambda: 90, (Rival("Slurm", "it", lambda: 30, 5),), True), ())

    assert times + rates == [
        "| Start | 10 ms | srun | 30 ms | 0.333 | ≤ 0.5 | met |",
        "|  |  | hq | 5 ms | 2 |  | HyperQueue wins |",
        "| Rate | 90/s | it | 30/s | 3 | ≥ 5 | **missed** |",
    ]


def test_a_peer_that_is_absent_or_fails_gives_no_verdict():
    def fail():
        raise TrialError("it did not start")

    srun, sbatch, _ = rows.rows(rows.UNSAVED_S)[0].rivals
    row = Row("start", "Start", lambda: 1.0, (srun, sbatch, Rival("Other", "other", fail, 1)))

    assert table.measure(row, absent={rows.SLURM}) == [
        "| Start | 1 s | `srun` | skipped |  | ≤ 0.5 |  |",
        "|  |  | `sbatch` | skipped |  | ≤ 0.05 |  |",
        "|  |  | other | failed |  | ≤ 1 |  |",
    ]
