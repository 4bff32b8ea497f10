"""The HTML report of a study, read as a browser would parse it."""

import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from phalanx_scheduler.simulator.results import LOSSES, Fact, Moment, Result, SizeClass, Spread, Study
from phalanx_tools.replay.report import render

NO_TIME = Spread(0, 0, 0)
MINUS, TIMES, DASH = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}", "\N{EN DASH}"


def size(gpus, wait_s=60):
    return SizeClass(gpus, 50, Spread(wait_s, 0, 10 * wait_s), Spread(4000, 3000, 90000))


def result(name="phalanx", **changes):
    usual = Result(
        name=name,
        policy="phalanx",
        jobs=100,
        finished=100,
        unfinished={},
        span_s=4 * 86400,
        wait=Spread(600, 0, 7200),
        first_wait=Spread(500, 0, 7000),
        completion=Spread(4000, 3000, 90000),
        by_size=[size("1"), size("9-32")],
        utilisation=0.8,
        goodput=0.9,
        gpu_hours=1000,
        useful_gpu_hours=900,
        lost_gpu_hours=dict.fromkeys(LOSSES, 20),
        node_faults=5,
        interruptions=4,
        preemptions=0,
        fairness=0.9,
        fairness_among="users",
        cost=None,
        energy_kwh=700,
        wait_percentiles_s=[0] * 60 + [1.25**nth for nth in range(41)],
        timeline=[Moment(day * 86400, 100, 300 * day, 8) for day in range(4)],
    )
    return replace(usual, **changes)


def idle(name="idle"):
    spreads = dict.fromkeys(["wait", "first_wait", "completion"], NO_TIME)
    zeros = dict.fromkeys(["jobs", "finished", "span_s", "gpu_hours", "utilisation", "energy_kwh"], 0)
    lists = {"by_size": [], "wait_percentiles_s": [], "timeline": []}
    return result(name, unfinished={"never fitted": 100}, lost_gpu_hours={}, **spreads, **zeros, **lists)


def study(*results, **changes):
    facts = [Fact("Trace", "jobs.csv")], [Fact("Save time", "30 s")]
    return replace(Study("Last month", 128, *facts, list(results)), **changes)


class Page(HTMLParser):
    def __init__(self, study):
        super().__init__()
        self._builder = TreeBuilder()
        self.source = render(study)
        self.feed(self.source)
        self.root = self._builder.close()
        self.text = "".join(self.root.find("body").itertext())

    def handle_starttag(self, tag, attrs):
        if tag != "meta":
            self._builder.start(tag, dict(attrs))

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def row(self, label):
        """The first of that label. The best has a star."""
        cells = self.root.find(f".//tr[th='{label}']").findall("td")
        return ["*" * len(cell.findall("strong")) + " ".join(cell.itertext()) for cell in cells]


def test_it_says_that_slurm_is_a_likeness():
    assert "not Slurm itself" in render(study(result(), result("slurm", policy="slurm")))
    assert "Slurm" not in render(study(result()))


def test_the_headline_counts_every_loss_but_start_up_and_takes_the_best_rival_for_each_measure():
    frugal = result("frugal", policy="slurm-tuned", lost_gpu_hours={"placement": 60, "startup": 500})
    quick = result("quick", policy="fifo", wait=Spread(400, 0, 7200))
    page = Page(study(result(), quick, frugal, idle(), deciding=[Fact("Listening", "half of the jobs")]))
    verdict = "".join(page.root.find(".//section[@id='verdict']").itertext())
    assert "GPU-hours lost: 120 with phalanx, and 60 with frugal, a ratio of 2.00." in verdict
    assert "Mean wait: 10m00s with phalanx, and 6m40s with quick, a ratio of 1.50." in verdict
    assert "half of the jobs" in verdict
    assert "like for like" not in verdict


def test_the_verdict_says_when_the_best_rival_has_better_users():
    ours, tuned, plain = result(), result("tuned", policy="slurm-tuned"), result("plain", policy="slurm")
    tuned = replace(tuned, lost_gpu_hours={cause: hours / 2 for cause, hours in ours.lost_gpu_hours.items()})
    page = Page(study(ours, tuned, plain, better_users=["tuned"]))
    verdict = "".join(page.root.find(".//section[@id='verdict']").itertext())
    assert "a ratio of 2.00. That is not like for like, as the users of tuned save better." in verdict
    assert "with the same users: 120 with phalanx, and 120 with plain, a ratio of 1.00." in verdict
    assert "best rival" not in Page(study(result(), result("other"))).text


def test_long_waits_by_size_are_not_crowded_at_the_end_of_their_axis():
    page = render(study(result(by_size=[size("1", 7200)])))
    assert "Mean wait (log scale)" in page


def test_it_says_first_that_all_is_simulated_and_last_what_was_assumed():
    text = Page(study(result())).text
    order = [
        "Everything here is simulated",
        "Goodput",
        *LOSSES.values(),
        "over time",
        "jobs.csv",
        "Save time",
    ]
    places = [text.index(each) for each in order]
    assert places == sorted(places)


def test_it_needs_nothing_else():
    page = Page(study(result(), result("other")))
    assert not re.search(r"<script|<link|<img|src=|url\(|@import|https?:", page.source)
    assert {link.get("href") for link in page.root.iter("a")} == {"#inputs", "#assumptions"}


def test_the_order_in_which_things_were_counted_changes_no_byte():
    reasons, lost = {"a": 1, "b": 2}, dict(zip(LOSSES, range(len(LOSSES)), strict=True))
    one = result(unfinished=reasons, lost_gpu_hours=lost)
    other = result(unfinished=dict(reversed(reasons.items())), lost_gpu_hours=dict(reversed(lost.items())))
    assert render(study(one)) == render(study(other))


def test_the_best_is_marked_and_the_rest_compare_with_the_first():
    quick = result("quick", wait=Spread(300, 0, 7200), goodput=0.85, utilisation=0.9, preemptions=7)
    slow = result("slow", wait=Spread(1800, 0, 9000), goodput=0.95)
    page = Page(study(result(), quick, slow))
    assert page.row("Mean") == ["10m00s", f"*5m00s {MINUS}50%", f"30m00s 3{TIMES}"]
    assert page.row("Goodput") == ["90.0%", f"85.0% {MINUS}5.0 pts", "*95.0% +5.0 pts"]
    assert page.row("Preemptions") == ["*0", "7 +7", "*0 same"]
    assert page.row("Utilisation") == ["80.0%", "90.0% +10.0 pts", "80.0% same"]


def test_a_difference_too_small_to_show_wins_nothing():
    page = Page(study(result(), result("other", goodput=0.90001)))
    assert page.row("Goodput") == ["90.0%", "90.0% similar"]


def test_a_result_that_did_nothing_wins_nothing():
    page = Page(study(result(), idle()))
    assert page.row("Mean") == ["10m00s", DASH]
    assert not page.row("Lost GPU-hours")[1].startswith("*")
    assert page.row("Unfinished") == ["*0", "100 +100"]
    assert "idle left 100 jobs unfinished: never fitted (100)" in page.text
    assert "did not finish the same jobs" in page.text


def test_jobs_that_all_ran_out_of_time_still_waited():
    page = Page(study(result(finished=0, unfinished={"reached their time limit": 100})))
    assert page.row("Mean") == ["10m00s"]
    assert page.root.find(".//svg[@aria-label='Distribution of waits']") is not None


def test_cost_is_shown_only_where_there_is_one():
    assert "Cost" not in Page(study(result())).text
    assert Page(study(result(), result("priced", cost=1234.5))).row("Cost") == [DASH, "1,234.50"]


def test_sizes_line_up_when_a_result_lacks_one():
    few, all_ = result(by_size=[size("129+")]), result("all", by_size=[size("2-8", 30), size("129+")])
    page = Page(study(few, all_))
    assert page.text.index("2-8 GPUs: 0 to 50 jobs") < page.text.index("129+ GPUs: 50 jobs")
    assert page.row("Mean wait") == [DASH, "30 s"]


def test_bars_and_curves_are_where_their_axes_say():
    page = Page(study(result(wait_percentiles_s=[0] * 50 + [60] * 50 + [3600])))
    assert [part.get("style") for part in page.root.findall(".//div[@class='bar']/span")] == [
        "width:13.33%"
    ] * 7
    plot = page.root.find(".//svg[@aria-label='Distribution of waits']")
    ticks = {each.text: float(each.get("x")[:-1]) for each in plot.findall("text[@class='across']")}
    points = plot.find(".//polyline").get("points").split()
    assert [points[0], points[50], points[100]] == ["0,1000", f"{ticks['1m'] * 10:.0f},500", "1000,0"]
    assert ticks["1h"] == 100


def test_every_text_is_shown_and_none_is_obeyed():
    text = "</title></style><em a='1' b=\"2\">&amp;"
    odd = result(text, policy=text + "!", unfinished={text: 1}, fairness_among=text, by_size=[size(text)])
    facts = [Fact(text, text)]
    page = Page(study(odd, odd, result(text), title=text, inputs=facts, assumptions=facts, deciding=facts))
    assert "<em" not in page.source
    assert page.root.find(".//h1").text == text
    assert page.root.find(".//svg[@role='img'][@b]") is None


def test_a_long_name_is_given_whole_only_once():
    name = "settings/" * 20 + "daly.yaml"
    text = Page(study(result(), result(name))).text
    assert text.count(name) == 1
    assert text.count("daly.yaml") > 5


def test_a_name_that_is_not_text_can_still_be_written():
    assert rb"caf\udce9\x1b" in render(study(result("caf\udce9\x1b"))).encode()


@pytest.mark.parametrize(
    "results",
    [
        [],
        [idle()],
        [idle(), result()],
        [result(wait=NO_TIME, wait_percentiles_s=[0] * 101, by_size=[size("1", 0)])],
        [result(span_s=0, timeline=[Moment(0, 0, 0, 0)], lost_gpu_hours=dict.fromkeys(LOSSES, 1e-9))],
        [result(wait_percentiles_s=[1e-6] * 100 + [1e10], timeline=[Moment(0, 500, 1e8, 0)])],
        [result("x" * 500)] * 7,
    ],
    ids=["none", "idle", "idle first", "no waits", "an instant", "extremes", "long names"],
)
def test_odd_results_stay_inside_their_plots(results):
    page = Page(study(*results))
    assert not re.search(r"\b(nan|inf)\b|\de[-+]\d", page.text)
    for line in page.root.iter("polyline"):
        assert all(0 <= int(each) <= 1000 for each in re.split("[ ,]", line.get("points")))


def test_it_does_not_load_grpc():
    script = "import sys, phalanx_tools.replay.report; sys.exit('grpc' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
