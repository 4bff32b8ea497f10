"""The model's free parameters. `python -m benchmarks.cost` fits them, and prints these defaults."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Calibration:
    # Collectives, from all-reduce sweeps. The shares are of the link's rate.
    scaleup_share: float = 0.8
    in_switch_share: float = 0.69
    scaleout_share: float = 1.0
    scaleup_latency_s: float = 4.13e-05
    scaleout_latency_s: float = 0.000139  # For each doubling of the domains.
    pipelining: float = 1.12  # Time to fill a ring's pipeline, in geometric means of latency and transfer.
    tiers_exposed: float = 0.349  # Of the faster tier's time, in a collective over both.

    # Kernels, from training runs.
    operands_exposed: float = 0.456  # The share of a product's traffic that its arithmetic does not hide.
    joules_per_flop: float = 6.51e-13  # In 16 bits, with the data's movement.
    kernel_s: float = 1.01e-05  # To fill and drain the device.
    memory_share: float = 0.805
    flash_intensity: float = 87.7  # FLOPs for each byte that a first FlashAttention moves.
    fused_attention_share: float = 0.818  # Tuned attention's rate, against a large matrix product's.
    eager_passes: float = 1.83  # Over the activations, for each that fused kernels need.
    launch_s: float = 2.02e-05  # The host's time for one operation.

    # Whole steps, likewise.
    overlap_exposed: float = 0.48  # The share of overlapped communication that still slows the computing.
    jitter: float = 0.0102  # Waiting for the slowest, for each doubling of the domains.
