"""Keeps the adapters on PYTHONPATH where a batch script replaces it, or nothing would save the job's work."""

import re

_IS_SHELL = re.compile(rb"#!.*\b(ba|da|z)?sh\b")
_TEXT_OR_ASSIGNMENT = re.compile(
    rb"""
    (?<!\S)\#[^\n]* | \\. | '[^']*' | "(?:\\.|[^"\\])*"                         # These are only text,
    | (?<!<)<<-?[ \t]*['"\\]?(?P<end>[A-Za-z_]\w*) .*? (?:^\t*(?P=end)$|\Z)     # as is a here-document.
    | (?P<assignment>
        (?:^|[;&(]) [ \t]* (?:(?:export|env|time|then|else|do|\w+=[^\s;&(]*)[ \t]+){0,20} PYTHONPATH=
        (?!["']*(?:[\s;&]|\Z)) (?![^\s;&(]*(?:PYTHONPATH|PHALANX_ADAPTERS))
    )""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_READS_IT = re.compile(rb"\$\{?PYTHONPATH\b")
_ONLY_EXTENDS_OR_PRINTS = re.compile(rb"\s*(#|echo\b|(export\s+)?PYTHONPATH=)")


def keeping_adapters(script: bytes) -> bytes:
    """A script that uses the variable itself, as the name of one folder perhaps, is left as it is."""
    commands = re.split(rb"[\n;&]", script)
    uses_it = any(_READS_IT.search(each) and not _ONLY_EXTENDS_OR_PRINTS.match(each) for each in commands)
    if uses_it or not _IS_SHELL.match(script):
        return script
    return _TEXT_OR_ASSIGNMENT.sub(lambda it: it[0] + b"$PHALANX_ADAPTERS:" * bool(it["assignment"]), script)
