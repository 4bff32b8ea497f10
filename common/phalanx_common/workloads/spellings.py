"""Reads the spellings that frameworks and published tables have for a workload's settings."""

import re

from phalanx_common.inputs.ranges import letters, word
from phalanx_proto.workload import Kernels, Precision, Recompute, Sharding


def precision(text: object) -> Precision:
    if isinstance(text, str) and letters(text).startswith("fp8"):  # Each recipe for scaling has its own name.
        return Precision.FP8
    return word(text, _PRECISIONS, "bf16, fp16, fp8 or fp32")


def cache_precision(text: object) -> Precision:
    """Reads a cache's precision. Only its size counts, so 8-bit integers are taken as FP8."""
    if isinstance(text, str) and letters(text).startswith("fp8"):
        return Precision.FP8
    return word(text, _CACHE_PRECISIONS, "bf16, fp16, fp8, int8 or fp32")


def is_engine_recipe(text: str) -> bool:
    """Returns whether a precision is named as Transformer Engine names its ways of scaling FP8."""
    return letters(text).startswith(
        ("fp8cs", "fp8ds", "fp8sc", "fp8mx", "fp8current", "fp8delayed", "fp8hybrid")
    )


def recompute(text: object) -> Recompute:
    return word(text, _RECOMPUTES, "none, selective, most or full")


def sharding(text: object) -> Sharding:
    return word(text, _SHARDINGS, "ddp, zero1, zero2, zero3, fsdp or hsdp")


def kernels(text: object) -> Kernels:
    return word(text, _KERNELS, "fused, compiled, flash or unfused")


def stack(name: str) -> str:
    """Normalises the name of a software stack. Any name is accepted, as a site may have its own."""
    return _STACKS.get(letters(name)) or re.sub(r"[\s_]+", "-", name.strip().lower())


_PRECISIONS = {
    before + spelling + after: meaning
    for meaning, spellings in {
        Precision.FP32: "fp32 float32 f32 tf32",
        Precision.FP16: "fp16 float16 f16 half",
        Precision.BF16: "bf16 bfloat16",
        Precision.FP8: "fp8 float8 fp8cs fp8ds fp8sc fp8mx mxfp8 fp8e4m3 fp8e5m2 fp8hybrid",
    }.items()
    for spelling in spellings.split()
    for before, after in [("", ""), ("amp", ""), ("torch", ""), ("mixed", ""), ("", "mixed")]
}
_CACHE_PRECISIONS = _PRECISIONS | dict.fromkeys(["int8", "uint8", "torchint8", "q8", "q80"], Precision.FP8)
_RECOMPUTES = {
    spelling: meaning
    for meaning, spellings in {
        Recompute.NONE: "none false no off 0",
        Recompute.SELECTIVE: "selective minimal minimaloffloaded minimalflash",
        Recompute.MOST: "most qkvprojoffloaded saveqkvproj savedotexceptmlp savedotexceptmlpwi saveoutproj",
        Recompute.FULL: "full true yes on 1",
    }.items()
    for spelling in spellings.split()
}
_SHARDINGS = {
    before + spelling: meaning
    for meaning, spellings in {
        Sharding.DDP: "ddp none noshard zero0 zerostage0",
        Sharding.ZERO1: "zero1 zerostage1 distributedoptimizer",
        Sharding.ZERO2: "zero2 zerostage2 shardgradop",
        Sharding.FSDP: "fsdp fsdp2 zero3 zerostage3 fullshard",
        Sharding.HSDP: "hsdp hybridshard hybridshardzero2",
    }.items()
    for spelling in spellings.split()
    for before in ["", "fsdp", "deepspeed"]
}
_KERNELS = {str(each): each for each in Kernels}
_STACKS = {
    **dict.fromkeys(["onnx", "onnxruntime", "ort"], "onnx-runtime"),
    "openxla": "xla",
    "awsneuron": "neuron",
    "hip": "rocm",
}
