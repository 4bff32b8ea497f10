import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "clusters"


@pytest.fixture
def draw(phalanx):
    def draw(text, *flags, status=0):
        Path("file").write_text(text)
        printed = phalanx("topology", "file", *flags, status=status)
        return printed.err if status else printed.out

    return draw


@pytest.mark.parametrize(
    ("example", "nodes", "line"),
    [
        ("h100-fat-tree", 16_384, "rack rack[1-1024]: 1,024 of 16 nodes each  h[00001-16384]"),
        ("nvl72", 36, "rack rack2: 18 nodes  gb[19-36]"),
        ("optical-gpu", 12, "each pod has 4 optical ports"),
        ("owned-and-rented", 244, "under no switch: 208 nodes"),
        ("tpu-pod", 48, "3 cubes in 1 optical pod"),
        ("two-sites", 12, "rack rack4: 2 nodes  west-m[1-2] (rented-MI300X)"),
    ],
)
def test_the_examples(example, nodes, line, phalanx):
    assert line in phalanx("topology", EXAMPLES / f"{example}.yaml").out
    assert len(json.loads(phalanx("topology", EXAMPLES / f"{example}.yaml", "--json").out)["nodes"]) == nodes


def test_the_page_shows_what_is_printed(phalanx, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert (
        phalanx("topology", "examples/clusters/h100-fat-tree.yaml").out
        in Path("docs/clusters.md").read_text()
    )


def test_json_has_each_nodes_switches_from_the_root_down(draw):
    found = json.loads(draw("SwitchName=s1 Nodes=a\nSwitchName=top Switches=s1", "--json"))
    assert found["nodes"] == [{"name": "a", "path": ["top", "s1"], "levels": ["spine", "leaf"], "pool": None}]


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"SwitchName=s{leaf} Nodes=r{leaf}n[1-{12 + leaf % 9}]\n" for leaf in range(1000)),
        "nodes: [{count: 16384, accelerator: TPU-v4, torus: {chips: 16x16x16, optical: true}}]",
        "nodes: [{count: 16384, accelerator: TPU-v5e, torus: 16x16}]",
        "nodes:\n" + "".join(f"- {{count: 100, accelerator: H100, name: p{pool}}}\n" for pool in range(160)),
        "nodes:\n"
        + "".join(
            f"- {{count: 160, accelerator: H100, site: s{site}, tenure: spot}}\n" for site in range(100)
        ),
    ],
    ids=["uneven leaves", "optical pods", "flat tori", "pools", "sites"],
)
def test_sixteen_thousand_nodes_fit_a_screen(text, draw):
    lines = draw(text).splitlines()
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 200


def test_an_odd_switch_keeps_a_line_of_its_own_and_all_draws_each(draw):
    text = "nodes: [{names: 'n[001-163]', accelerator: H100, levels: {rack: 4}}]"
    assert "rack rack[1-40]: 40 of 4 nodes each" in draw(text)
    assert "rack rack41: 3 nodes  n[161-163]" in draw(text)
    assert draw(text, "--all").count("rack rack") == 41


def test_a_long_table_says_what_it_leaves_out(draw):
    text = "sites: {a: }\ndatasets:\n" + "".join(
        f"  d{number}: {{size: 1G, at: a}}\n" for number in range(20)
    )
    assert "and 8 more, which --all shows" in draw(text)
    assert "d19" in draw(text, "--all")


def test_a_topology_with_nothing_in_it_says_so(draw):
    text = "- {topology: a, tree: {switches: []}}\n- {topology: b, flat: true}"
    assert "empty of nodes" in draw(text)
    assert "also has b: choose with --name" in draw(text)
    assert "all are equally near" in draw(text, "--name", "b")


def test_names_are_neither_markup_nor_escapes(draw):
    drawn = draw('- {topology: t, tree: {switches: [{switch: "[red]\\e[2J", nodes: a}]}}')
    assert r"[red]\x1b[2J" in drawn


def test_a_cycle_and_an_empty_file_are_bad_input(draw):
    assert "line 1: the switches form a cycle, a -> a" in draw("SwitchName=a Switches=a", "--json", status=2)
    assert "file is empty" in draw("", status=2)
