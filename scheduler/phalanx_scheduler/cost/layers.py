"""This module times one transformer layer's forward pass on one device, kernel by kernel."""

import math
from typing import NamedTuple

from phalanx_proto.workload import Kernels, Precision, Split, Transformer, Workload
from phalanx_scheduler.cost import experts
from phalanx_scheduler.cost.hardware import System
from phalanx_scheduler.cost.roofline import Roofline
from phalanx_scheduler.cost.shapes import sizes

# These count the bytes that go to or from memory, for each 16-bit value.
# Two norms read and write the hidden state, and two sums each read two and write one.
NORMS_AND_RESIDUALS = 20
SCORES = 13  # Scores are written, pass through the softmax and a dropout with its mask, and are read.
CAST_TO_FP8 = 6  # A value is read for its range and again for the cast, and written straight and transposed.
LATER_TILES = 2  # The tiles of FlashAttention-2 are this many times as long as those of the first.
ROTARY_DIM = 64  # With latent attention, a head's queries and keys are this much wider than its values.
CAPACITY = 1.25  # Static shapes pad each expert's tokens to this many times an even load.
TILE = 256  # A grouped product works out whole tiles of this many columns, whatever the experts' width.
SOFTMAX_HEAD_DIM = 128  # A narrower head takes as long, because the softmax of its scores sets the pace.

# A layer's forward pass issues this many operations.
OPERATIONS = {Kernels.UNFUSED: 40, Kernels.FLASH: 30, Kernels.COMPILED: 15, Kernels.FUSED: 15}


class Forward(NamedTuple):
    qkv_s: float  # This part of `matmuls_s` is for the projections into attention.
    down_s: float  # This part is for the MLP's last product.
    routed_s: float  # This part is for the routed experts.
    matmuls_s: float
    attention_s: float
    operands_s: float  # Memory adds this to the products.
    scores_s: float  # Memory adds this to attention.
    elementwise_s: float


def forward(
    work: Workload, model: Transformer, split: Split, system: System, tokens: float, keys: float
) -> Forward:
    """Time a layer for `tokens` that each attend to `keys` others, not counting those that the mask hides."""
    each, fitted, tp, hidden = sizes(model), system.calibration, split.tp, model.hidden
    chip = Roofline(system, work.precision)
    width, mlp, inputs = model.heads * model.head_dim / tp, each.mlp_width / tp, 1 + model.gated_mlp
    products = [chip.matmul(tokens, hidden, each.qkv_width / tp), chip.matmul(tokens, width, hidden)]
    down_s = routed_s = sorted_bytes = 0.0
    if mlp:
        products += chip.matmul(tokens, hidden, inputs * mlp), chip.matmul(tokens, mlp, hidden)
        down_s = products[-1][0]
    if each.visits:
        cuts = experts.tensor_ranks(split)
        routed = tokens * cuts / tp
        # Only the experts that some token visits do any work, and they are few when decoding a small batch.
        chance = 1 - (1 - model.active_experts / model.experts) ** (routed * split.ep)
        busy = each.visits / model.active_experts * model.experts / split.ep * chance
        rows, expert = routed * each.visits / busy, model.expert_ffn / cuts
        up, down, passes = inputs * expert, float(hidden), fitted.routing_passes
        if system.accelerator.static_graphs:
            rows *= CAPACITY
        elif not work.is_inference:  # Serving runs all the experts in one kernel.
            products.append((0.0, 2 * busy * fitted.expert_tail_s))
            up, down = TILE * math.ceil(up / TILE), TILE * math.ceil(down / TILE)
            if work.precision is Precision.FP8:  # Its products need each expert's tokens padded, in a copy.
                passes += 1
        products += chip.matmul(rows, hidden, up, busy), chip.matmul(rows, expert, down, busy)
        routed_s = products[-2][0] + products[-1][0]
        # A copy is read and written in each pass, on its way out and on its way back.
        sorted_bytes = 8 * passes * each.visits * hidden * cuts / tp
        mlp += each.visits * model.expert_ffn / tp
    matmuls_s, operands_s = map(sum, zip(*products, strict=True))

    flops, scores_s = 4 * tokens * keys * width, 0.0
    qkv = each.qkv_width / tp
    if model.kv_latent:  # Every head's key is expanded from the latent, and joined to the rotary one.
        flops *= 1 + ROTARY_DIM / model.head_dim / 2
        qkv = 3 * width + 2 * ROTARY_DIM * model.heads / tp
    flops_per_s = (Roofline(system, Precision.BF16) if work.precision is Precision.FP8 else chip).flops_per_s
    if work.kernels is Kernels.UNFUSED:  # It works out the masked scores too.
        attention_s = 2 * flops / flops_per_s
        scores_s = SCORES * tokens * 2 * keys * model.heads / tp / chip.bytes_per_s
    elif work.kernels is Kernels.FUSED:
        flops *= max(1, SOFTMAX_HEAD_DIM / model.head_dim)
        attention_s = flops / (flops_per_s * fitted.fused_attention_share)
    else:  # FlashAttention's tiles are small, so it reads keys and values again and again.
        attention_s = flops / flops_per_s
        intensity = fitted.flash_intensity * (LATER_TILES if work.kernels is Kernels.COMPILED else 1)
        scores_s = flops / intensity / chip.bytes_per_s

    own_hidden = hidden / tp if splits_sequence(work, split) else hidden
    traffic = NORMS_AND_RESIDUALS * own_hidden + sorted_bytes + 2 * (inputs + 1) * mlp + 4 * qkv
    if work.precision is Precision.FP32:
        traffic *= 2
    if work.kernels is Kernels.FLASH:
        traffic *= fitted.eager_passes
    elif system.accelerator.static_graphs:
        traffic /= 2  # The compiler folds each into the product before it, which saves the reading.
    if work.precision is Precision.FP8 and not work.is_inference:  # Serving knows the ranges beforehand.
        traffic += CAST_TO_FP8 * ((2 + each.visits) * own_hidden + width + mlp)
    elementwise_s = tokens * traffic / chip.bytes_per_s
    return Forward(
        products[0][0], down_s, routed_s, matmuls_s, attention_s, operands_s, scores_s, elementwise_s
    )


def splits_sequence(work: Workload, split: Split) -> bool:
    """Return whether tensor-parallel ranks also divide the norms, which came with selective recomputation."""
    return work.kernels is not Kernels.UNFUSED or split.recompute == "selective"
