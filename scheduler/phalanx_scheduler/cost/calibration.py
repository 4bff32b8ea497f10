"""These are the model's free parameters. `python -m benchmarks.cost` fits them, and prints these defaults."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Calibration:
    # These describe collectives, and are fitted to all-reduce sweeps. The shares are of the link's rate.
    scaleup_share: float = 0.8
    in_switch_share: float = 0.69
    scaleout_share: float = 1.0
    scaleup_latency_s: float = 4.13e-05
    scaleout_latency_s: float = 0.000139  # This is added for each doubling of the domains.
    pipelining: float = 1.12  # A ring's pipeline fills in this many geometric means of latency and transfer.
    tiers_exposed: float = 0.349  # This share of the faster tier's time shows in a collective over both.

    # These describe kernels, and are fitted to training runs.
    operands_exposed: float = 0.5  # This share of a product's traffic is not hidden by its arithmetic.
    joules_per_flop: float = 6.92e-13  # This is for 16 bits, and includes moving the data.
    kernel_s: float = 7.41e-06  # A kernel needs this long to fill and drain the device.
    memory_share: float = 0.803
    # The first FlashAttention does this many FLOPs for each byte that it moves.
    flash_intensity: float = 87.1
    # Tuned attention reaches this share of a large matrix product's rate.
    fused_attention_share: float = 0.821
    # Eager kernels pass over the activations this many times as often as fused ones.
    eager_passes: float = 1.77
    launch_s: float = 2.02e-05  # The host needs this long to issue one operation.

    compiled_share: float = 0.883  # A large product on a systolic array reaches this share of the peak.
    tile_intensity: float = 431  # A scratchpad's tiles allow this many FLOPs for each byte that is read.

    # These describe mixtures of experts, and are fitted to training runs.
    expert_tail_s: float = 5.47e-06  # An expert's product ends in a wave that leaves the device part idle.
    routing_passes: float = 1.93  # Sorting passes this many times over a token's copies, each way.
    routing_s: float = 0.00168  # The host needs this long to route a layer's tokens, in each pass.
    expert_launch_s: float = 5.25e-05  # It needs this much more for each expert on the device.
    dispatch_exposed: float = 0.6  # This share of the experts' exchange still slows the computing.

    # These describe decoding, and are fitted to inference runs.
    cache_share: float = 0.872  # Attention reads the cache at this share of the memory's bandwidth.
    rereads_exposed: float = 0.4  # Reading a key anew for each query head costs this share of a read.
    recorded_share: float = 0.416  # This share of a collective's latency is left in a recorded graph.
    gap_s: float = 2.87e-06  # A device idles this long between two kernels of a recorded graph.

    # These describe whole steps, and are fitted to training runs too.
    overlap_exposed: float = 0.354  # This share of overlapped communication still slows the computing.
    ring_hop_s: float = 4.58e-06  # A gather between domains needs this long for each rank of its ring.
    # A step waits this share longer for the slowest, for each doubling of the domains.
    jitter: float = 0.0105
