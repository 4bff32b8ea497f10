import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx.cli.diagnose import exporter_signals
from phalanx_agent.health.rules import Rules
from phalanx_agent.telemetry import dcgm
from phalanx_agent.telemetry.kernel_log import KernelLog
from phalanx_proto.protocol import Reading
from tests.support.shared import sample

RULES = Rules()
XID = "[12.5] NVRM: Xid (PCI:0000:9b:00): "


def phalanx(*arguments):
    command = [sys.executable, "-m", "phalanx", "diagnose", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def diagnose(*arguments):
    findings = json.loads(phalanx("--json", *arguments).stdout)["findings"]
    return [(found["device"], found["code"], found["blame"], found["action"]) for found in findings]


def judge_log(text):
    log = KernelLog()
    signals = filter(None, (log.read(line, number) for number, line in enumerate(text.split("\n"), 1)))
    return [(found.code, found.blame, found.action) for found in RULES.judge(signals)]


def exporter(**figures):
    [gpu] = dcgm.read(
        f'DCGM_FI_DEV_{name}{{gpu="0",UUID="GPU-1"}} {value}' for name, value in figures.items()
    )
    return gpu


@pytest.mark.parametrize(
    ("name", "findings"),
    [
        ("kernel-log/xid-48-63-94.log", [("0000:19:00", 48, "node", "reset-device")]),
        ("kernel-log/xid-119.log", [("0000:9b:00", 119, "node", "reset-device")]),
        ("kernel-log/xid-13-43.log", [("0000:38:00", 13, "job", "restart-job")]),
        (
            "kernel-log/xid-149-154.log",
            [
                (f"{domain}:01:00", code, "node", "reset-device")
                for domain, code in (("0008", 149), ("0009", 149), ("0018", 154), ("0019", 154))
            ],
        ),
        ("kernel-log/kmsg-no-xid.log", []),
        ("dcgm/h100x8.prom", []),
        ("dcgm/t4.prom", []),
        ("dcgm/blank-value.prom", []),
    ],
)
def test_real_captures_are_read_rightly(name, findings):
    assert sorted(diagnose(sample(name))) == findings


def test_what_an_exporter_leaves_out_or_marks_as_no_value_is_unknown():
    h100s, [t4], [blank] = (
        dcgm.read(sample(f"dcgm/{name}.prom").read_text().splitlines())
        for name in ("h100x8", "t4", "blank-value")
    )
    assert (len(h100s), h100s[0].device, h100s[0].figures["power_watts"]) == (8, "0000:53:00", 113.611)
    assert (t4.figures["temperature_celsius"], t4.device.startswith("GPU-")) == (25, True)
    assert "row_remap_failed" not in t4.figures
    assert blank.figures == {"clock_mhz": 139}


@pytest.mark.parametrize(
    ("text", "findings"),
    [
        ("NVRM: Xid (0000:03:00): 31, Ch 00000001", [(31, "job", "restart-job")]),
        (
            "NVRM: Xid (PCI:0000:01:00 GPU-I:05 GPU-CI:00): 94, pid=7, Contained",
            [(94, "node", "restart-job")],
        ),
        ("6,1,2,-;NVRM: GPU 0000:29:00.0: GPU has fallen off the bus.", [(79, "node", "reboot-node")]),
        (
            "NVRM: The NVIDIA GPU 0000:18:00.0\nNVRM: in this system has\nNVRM: fallen off the bus",
            [(79, "node", "reboot-node")],
        ),
        (f"{XID}45, Ch 8, caused by previous Xid 149", [(45, "none", "none")]),
        (f"{XID}45, Ch 8\n{XID}79, gone\n{XID}45, Ch 9", [(79, "node", "reboot-node")]),
        (f"{XID}13, oops\n{XID}48, DBE", [(48, "node", "reset-device"), (13, "job", "restart-job")]),
        (f"{XID}145, RLW_RXPIPE Nonfatal XC0 i0 Link -1", [(145, "node", "none")]),
        (f"{XID}145, pid=1, name=nonfatal, RLW_RXPIPE  Fatal XC0", [(145, "node", "reset-device")]),
        (f"{XID}154, changed from 0x1 (GPU Reset Required) to 0x0 (None)", [(154, "none", "none")]),
        (f"{XID}154, changed from 0x0 (None) to 0x2 (Node Reboot Required)", [(154, "node", "reboot-node")]),
        (f"{XID}999, new", [(999, "node", "repair")]),
        ("nvidia-nvswitch0: SXid (PCI:0000:a9:00.0): 13, Non-fatal, Link 3", [("sxid:13", "node", "none")]),
        (
            "nvidia-nvswitch0: SXid (PCI:0000:a9:00.0): 20034, Fatal, Link 3",
            [("sxid:20034", "node", "reboot-node")],
        ),
    ],
)
def test_each_form_of_line(text, findings):
    assert judge_log(text) == findings


def test_old_and_new_names_give_the_same_figures():
    old = exporter(GPU_TEMP=60, POWER_USAGE=300, GPU_UTIL=50, FB_USED=2, XID_ERRORS=79)
    new = exporter(
        GPU_TEMP_CELSIUS=60, BOARD_POWER_WATTS=300, GPU_UTIL_RATIO=0.5, FB_USED_BYTES=2 << 20, XID_ERROR=79
    )
    assert old.figures == new.figures
    assert (new.reading(), new.last_xid) == (Reading("GPU-1", 0.5, 2 << 20, 60, 300), 79)
    assert exporter(SM_CLOCK=1980).reading() == exporter(SM_CLOCK_HERTZ=1.98e9).reading()
    counts = exporter(ECC_SBE_VOL_TOTAL=7, ECC_DBE_VOL_TOTAL=0, ROW_REMAP_FAILED=0, FB_USED=1e18).reading()
    assert counts == Reading("GPU-1", ecc_corrected=7, ecc_uncorrected=0, row_remap_failed=False)


@pytest.mark.parametrize(
    ("figures", "codes"),
    [
        ({"GPU_TEMP": 90}, ["overheating"]),
        ({"GPU_TEMP": 90, "SLOWDOWN_TEMP": 98}, []),
        ({"GPU_TEMP": 36, "SLOWDOWN_TEMP": -2}, []),
        ({"GPU_TEMP": 0x7FFFFFF2, "MEMORY_TEMP": 2**47, "XID_ERRORS": "NaN"}, []),
        ({"XID_ERRORS": 48, "ROW_REMAP_FAILURE": 1}, ["row-remap-failed"]),
        ({"ECC_DBE_VOL_TOTAL": 1}, ["ecc-uncorrected"]),
        ({"MEMORY_TEMP": 96}, ["overheating"]),
        ({"CLOCK_THROTTLE_REASONS": 0x4}, []),
        ({"CLOCK_THROTTLE_REASONS": 0x84}, ["power-brake"]),
    ],
)
def test_an_exporters_figures_are_judged(figures, codes):
    signals = exporter_signals(exporter(**figures), RULES.limits)
    assert [found.code for found in RULES.judge(signals)] == codes


def test_a_site_overrides_a_rule_and_keeps_the_rest(tmp_path):
    (log := tmp_path / "log").write_bytes(
        f"{XID}109, a\r\n".encode() + b"\xff\0\r\nNVRM: Xid (0000:01:00): 79, b"
    )
    (rules := tmp_path / "rules.yaml").write_text(
        "rules:\n  - {signals: ['xid:100-109'], blame: job, action: none}"
    )
    assert diagnose(log, "--rules", rules) == [
        ("0000:01:00", 79, "node", "reboot-node"),
        ("0000:9b:00", 109, "job", "none"),
    ]


@pytest.mark.parametrize(
    ("log", "rules", "message"),
    [
        ("Dear diary", "rules: []", "neither a kernel log nor"),
        ('DCGM_FI_DEV_GPU_TEMP{gpu="0"} hot', "rules: []", "line 1 is not a metric"),
        (XID, "rules:\n  - signals: [overheating]\n    blame: node\n    action: kick", "rules.yaml, line 4"),
        (XID, "rules:\n  - {signals: [xdi:79], blame: node, action: none}", "'xdi:79' is no signal"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, log, rules, message):
    (tmp_path / "log").write_text(log)
    (tmp_path / "rules.yaml").write_text(rules)
    result = phalanx(tmp_path / "log", "--rules", tmp_path / "rules.yaml")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


@given(
    st.sampled_from(["Xid", "SXid"]), st.integers(0, 10**8), st.text().filter(lambda text: "\n" not in text)
)
def test_every_code_has_a_rule_whatever_follows_it(family, code, rest):
    assert len(judge_log(f"NVRM: {family} (PCI:0000:01:00): {code}, {rest}")) == 1
