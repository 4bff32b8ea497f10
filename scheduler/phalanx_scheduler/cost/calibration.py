"""The model's free parameters. `python -m benchmarks.cost` fits them, and prints these defaults."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Calibration:
    # Collectives, from all-reduce sweeps. The shares are of the link's rate.
    scaleup_share: float = 0.8
    in_switch_share: float = 0.62
    scaleout_share: float = 0.9
    scaleup_latency_s: float = 40e-6
    scaleout_latency_s: float = 120e-6  # For each doubling of the domains.
    pipelining: float = 0.7  # Time to fill a ring's pipeline, in geometric means of latency and transfer.
    tiers_exposed: float = 0.45  # Of the faster tier's time, in a collective over both.

    # Kernels, from training runs.
    operands_exposed: float = (
        0.5  # The share of a product's memory traffic that its arithmetic does not hide.
    )
    tile_intensity: float = 1000  # FLOPs for each byte that a GPU reads again, as its cache is too small.
    kernel_s: float = 10e-6  # To fill and drain the device.
    memory_share: float = 0.8
    flash_intensity: float = 128  # FLOPs for each byte that a first FlashAttention moves.
    fused_attention_share: float = 0.7  # Tuned attention's rate, against a large matrix product's.
    eager_passes: float = 1.5  # Over the activations, for each that fused kernels need.
    launch_s: float = 20e-6  # The host's time for one operation.

    # Whole steps, likewise.
    overlap_exposed: float = 0.3  # The share of overlapped communication that still slows the computing.
    jitter: float = 0.01  # Waiting for the slowest, for each doubling of the domains.
