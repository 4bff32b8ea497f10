import asyncio
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from phalanx_common.errors import InputError
from phalanx_scheduler.core.events import CircuitsReported
from phalanx_scheduler.model.topology import Circuit
from phalanx_scheduler.server.optics import reconciler, simulated
from phalanx_scheduler.server.optics.command import CommandSwitch
from phalanx_scheduler.server.optics.simulated import SimulatedSwitch
from phalanx_scheduler.server.optics.switch import SwitchError, Wiring
from tests.support.live import until
from tests.support.stand_in import StandInDriver, running

AB, AC, CD, EF = (Circuit(*ports) for ports in ("ab", "ac", "cd", "ef"))


@pytest.fixture
def switch(tmp_path):
    return SimulatedSwitch(tmp_path, switching_s=0)


async def settle(switch, *wanted):
    report, _ = await reconciler.reconcile(switch, frozenset(wanted))
    return report


async def test_the_simulated_switch_refuses_what_a_real_one_would_and_does_the_rest(switch, tmp_path):
    await switch.connect([AB])
    with pytest.raises(SwitchError, match="refused 1 circuit: port 'a' is in another circuit"):
        await switch.connect([AC, EF])
    simulated.inject(tmp_path, "port-down:d")
    with pytest.raises(SwitchError, match="port 'd' is broken"):
        await switch.connect([CD])
    assert await SimulatedSwitch(tmp_path).read() == Wiring({AB, EF}, {"d"})


async def test_another_process_breaks_a_port_of_any_name(switch, tmp_path):
    await switch.connect([Circuit.between("pod 1:x+/é", "z"), AB])
    program = "import sys, pathlib, phalanx_scheduler.server.optics.simulated as s\n"
    program += "print(s.inject(pathlib.Path(sys.argv[1]), sys.argv[2]))"
    said = subprocess.check_output(
        [sys.executable, "-c", program, tmp_path, "port-down:pod 1:x+/é"], text=True
    )
    assert said == "Port 'pod 1:x+/é' is broken, and has lost its circuit.\n"
    assert await switch.read() == Wiring({AB}, {"pod 1:x+/é"})


@pytest.mark.parametrize("kind", ["", "fire", "port-down", "port-down:", "down:a", "port-down:\udcff"])
def test_an_unknown_fault_is_refused(tmp_path, kind):
    with pytest.raises(InputError, match="choose port-down:PORT, down, reboot or clear"):
        simulated.inject(tmp_path, kind)


@pytest.mark.parametrize(("text", "problem"), [("{", "is damaged"), ('{"format": 9}', "has format 9")])
async def test_a_state_that_cannot_be_used_is_named(switch, tmp_path, text, problem):
    (tmp_path / simulated.FILE).write_text(text)
    assert problem in (await settle(switch, AB)).failure
    with pytest.raises(InputError, match=problem):
        simulated.inject(tmp_path, "clear")


async def test_ports_pass_to_new_circuits_and_a_wanted_one_is_never_touched(switch, tmp_path):
    assert (await settle(switch, AB, CD, EF)).made == {AB, CD, EF}
    assert (await settle(switch, AC, EF)).made == {AC, EF}
    assert (await settle(switch, AC, EF)).made == {AC, EF}
    assert simulated.touches(tmp_path) == {AB: 2, CD: 2, AC: 1, EF: 1}


async def test_circuits_come_back_after_each_fault(switch, tmp_path):
    await settle(switch, AB, CD)
    simulated.inject(tmp_path, "down")
    assert await settle(switch, AB, CD) == CircuitsReported(failure="the simulated switch cannot be reached")
    simulated.inject(tmp_path, "clear")
    simulated.inject(tmp_path, "port-down:c")
    assert await settle(switch, AB, CD) == CircuitsReported({AB}, {"c"})
    assert simulated.touches(tmp_path) == {AB: 1, CD: 1}
    simulated.inject(tmp_path, "clear")
    simulated.inject(tmp_path, "reboot")
    assert await settle(switch, AB, CD) == CircuitsReported({AB, CD})


async def test_a_refused_change_hides_no_circuit_and_frees_no_port(tmp_path):
    command = f"""tee -a {tmp_path}/asked | grep -q '"read"' || {{ echo locked >&2; exit 4; }}
        echo '{{"circuits": [["b", "a"], ["x", "y"]], "vendor": 1}}'"""
    report, trouble = await reconciler.reconcile(CommandSwitch(command), frozenset({AC, EF, Circuit(*"xy")}))
    assert report == CircuitsReported({Circuit(*"xy")})
    assert trouble == "the switch command, asked to connect, exited with status 4: locked"
    asked = map(json.loads, (tmp_path / "asked").read_text().splitlines())
    assert [each for each in asked if each["action"] != "read"] == [
        {"format": 1, "action": "disconnect", "circuits": [["a", "b"]]},
        {"format": 1, "action": "connect", "circuits": [["e", "f"]]},
    ]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("true", "printed nothing"),
        ("echo Welcome", "JSON is malformed"),
        ("echo {}", "missing required field `circuits`"),
        ("""echo '{"circuits": [["a", 1]]}'""", r"Expected `str`, got `int` - at `\$.circuits\[0\]\[1\]`"),
        ("head -c 17000000 /dev/zero", "printed more than 16,777,216 bytes"),
        ("/no/such/driver", "exited with status 127: .*/no/such/driver"),
    ],
)
async def test_a_bad_answer_is_explained(command, problem):
    with pytest.raises(SwitchError, match=f"the switch command, asked to read, .*{problem}"):
        await CommandSwitch(command).read()


async def test_a_command_that_takes_no_request_and_hangs_times_out():
    many = [Circuit(f"a{each}", f"b{each}") for each in range(20_000)]
    with pytest.raises(SwitchError, match=r"timed out after 0\.2 s"):
        await CommandSwitch("sleep 600", timeout_s=0.2).connect(many)


async def test_the_task_follows_changes_reloads_and_the_store(tmp_path, monkeypatch):
    for kind in (SimulatedSwitch, CommandSwitch):
        monkeypatch.setattr(kind, "period_s", 3600)
    driver = StandInDriver()

    def change(**changes):
        vars(driver).update(changes)
        driver.circuits_changed.set()

    async with running(reconciler.run(driver, tmp_path, frozenset)):
        change(state=[CD])
        await asyncio.to_thread(until, lambda: not driver.circuits_changed.is_set())
        assert driver.turns == 0
        change(site=SimpleNamespace(has_optics=True, switch_command=""), failure="the disk is full")
        await asyncio.to_thread(until, lambda: driver.turns)
        change(state=[AB], failure=None)
        assert await driver.heard() == CircuitsReported({AB})
        assert simulated.touches(tmp_path) == {AB: 1}
        command = """echo '{"circuits": [], "broken_ports": ["a"]}'"""
        change(site=SimpleNamespace(has_optics=True, switch_command=command))
        assert await driver.heard() == CircuitsReported(broken_ports={"a"})


async def test_a_reboot_is_mended_unasked(tmp_path):
    driver = StandInDriver()
    driver.site, driver.state = SimpleNamespace(has_optics=True, switch_command=""), [AB]
    async with running(reconciler.run(driver, tmp_path, frozenset)):
        await driver.heard()
        simulated.inject(tmp_path, "reboot")
        assert await driver.heard() == CircuitsReported({AB})
    assert simulated.touches(tmp_path) == {AB: 2}
