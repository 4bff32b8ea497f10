"""Keeps the adapters on PYTHONPATH where a shell script replaces it, or nothing would save the job's work."""

import os
import re
from collections.abc import Iterator, Sequence

WORDS_BEFORE_MAX = 20

_OURS = b"${PHALANX_ADAPTERS-/dev/null}:"
_WITHOUT_OURS = b"${PYTHONPATH#%s}" % _OURS

_IS_SHELL = re.compile(rb"#!.*\b(ba|da|z)?sh\b|(?!#!)")
_BEFORE_A_SCRIPT = re.compile(r"\b(ba|da|z)?sh( -\S+)* -[a-z]*c$")
_BEFORE_A_VARIABLE = re.compile(r"\benv( \w+=\S*)*$")
_READ = rb"(?<!\\)\$(?:PYTHONPATH\b|\{PYTHONPATH\})"
_PART = re.compile(
    rb"""
    (?<!\S)\#[^\n]* | \\. | '[^']*'                                             # These are only text,
    | (?<!<)<<-?[ \t]*['"\\]?(?P<end>[A-Za-z_]\w*) .*? (?:^\t*(?P=end)$|\Z)     # as is a here-document.
    | (?P<assignment>
        (?:^|[;&(]) [ \t]* (?:(?:export|env|time|then|else|do|\w+=[^\s;&(]*)[ \t]+){0,20} PYTHONPATH=
        (?!["']*(?:[\s;&]|\Z)) (?![^\s;&(]*(?:PYTHONPATH|PHALANX_ADAPTERS))
    )
    | PYTHONPATH=(?:"[^"]*"|[^\s;&("'])*                                        # This passes it on.
    | (?P<may_read>"(?:\\.|[^"\\])*" | """
    + _READ
    + rb")",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)


def replaces_pythonpath(script: bytes) -> bool:
    if b"PYTHONPATH=" not in script or not _IS_SHELL.match(script):
        return False
    return any(part["assignment"] for part in _PART.finditer(script))


def keeping_adapters(script: bytes) -> bytes:
    """Where the script reads the variable, as the name of one folder perhaps, it still gets its own value."""
    return _PART.sub(_mended, script) if replaces_pythonpath(script) else script


def command_keeping_adapters(command: Sequence[str], adapters: str) -> Iterator[str]:
    """Do the same for the text of `sh -c`, and for the variables that `env` sets."""
    for number, word in enumerate(command):
        before = " ".join(command[max(0, number - WORDS_BEFORE_MAX) : number])
        if "PYTHONPATH=" not in word:
            yield word
        elif _BEFORE_A_SCRIPT.search(before):
            yield os.fsdecode(keeping_adapters(os.fsencode(word)))
        elif _BEFORE_A_VARIABLE.search(before):
            yield re.sub(r"^PYTHONPATH=(?=.)", lambda name: f"{name[0]}{adapters}:", word)
        else:
            yield word


def _mended(part: re.Match[bytes]) -> bytes:
    if part["assignment"]:
        return part[0] + _OURS
    if part["may_read"] and b"PYTHONPATH=" not in part[0]:
        return re.sub(_READ, _WITHOUT_OURS, part[0])
    return part[0]
