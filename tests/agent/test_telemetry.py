import pytest

from phalanx_agent.telemetry import nvml
from phalanx_agent.telemetry.simulated import Simulated


def test_power_follows_load_at_once_and_heat_with_a_lag():
    source = Simulated("gpu01", "H100", 2)
    busy = {source.ids[0]}
    source.read(set(), now=0)
    soon, idle = source.read(busy, now=1)
    later, _ = source.read(busy, now=120)
    assert soon.power_watts > 600 > 100 > idle.power_watts
    assert soon.utilization > 0.8 > idle.utilization
    assert soon.temperature_celsius < 40 < 65 < later.temperature_celsius


def test_a_simulated_node_keeps_its_devices_across_restarts():
    assert Simulated("a", "H100", 8).ids == Simulated("a", "H100", 8).ids != Simulated("b", "H100", 8).ids


def test_each_vendor_gets_its_own_variable_and_no_other():
    source = Simulated("a", "MI300X", 8)
    assert source.environment(source.ids[2:4]) == {"ROCR_VISIBLE_DEVICES": "2,3"}


@pytest.mark.parametrize(
    ("product", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("Tesla T4", "T4"),
        ("NVIDIA L40S", "L40S"),
    ],
)
def test_a_gpu_goes_by_its_usual_name(product, name):
    assert nvml.short_name(product) == name


def test_a_host_serves_with_whatever_it_really_has():
    source = nvml.discover()
    assert not source.simulated
    assert source.cpus >= 1
    assert [reading.device for reading in source.read(set(), now=0)] == list(source.ids)
