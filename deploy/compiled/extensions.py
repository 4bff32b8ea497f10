"""This script rewrites and compiles the copy of the packages that is in the working directory."""

from pathlib import Path

from mypyc.build import mypycify
from rewriting import rewritten
from setuptools import setup

# The protocol stays plain, since agents have msgspec make its records, and so does the cost model, whose
# answers the core keeps.
PACKAGES = ("core", "model", "placement", "simulator")
PLAIN = ("__init__.py", "model/policy.py")  # The policy's rules inherit fields.
# Compiled code raises an error where mypy thinks that it cannot get, so mypy must be right about that.
MYPY_FLAGS = ("--config-file=", "--follow-imports=silent", "--ignore-missing-imports", "--warn-unreachable")
# A fused multiplication and addition would round differently from Python's.
C_FLAGS = ("-ffp-contract=off", "-Wno-error")


def main() -> None:
    paths = sorted(
        path
        for package in PACKAGES
        for path in Path("phalanx_scheduler", package).rglob("*.py")
        if not any(map(path.match, PLAIN))
    )
    for path in paths:
        path.write_text(rewritten(path.read_text("utf-8"), str(path)), "utf-8")
    extensions = mypycify(
        [*MYPY_FLAGS, *map(str, paths)],
        opt_level="1",  # A higher level takes half as long again to build, and is no faster.
        debug_level="0",
        multi_file=True,
        group_name="phalanx_scheduler",
    )
    for extension in extensions:
        extension.extra_compile_args = [*extension.extra_compile_args, *C_FLAGS]
    setup(name="phalanx", packages=[], ext_modules=extensions, script_args=["-q", "build_ext", "--inplace"])


if __name__ == "__main__":
    main()
