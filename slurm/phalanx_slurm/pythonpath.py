"""Keeps the adapters on PYTHONPATH where a script replaces it, or nothing would save the job's work."""

import os
import re
from collections.abc import Iterator, Sequence

WORDS_BEFORE_MAX = 20

_OURS = b"${PHALANX_ADAPTERS-/dev/null}:"
_WITHOUT_OURS = b"${PYTHONPATH#%s}" % _OURS
_OURS_IN_MAKE = rb"\g<0>$(PHALANX_ADAPTERS:%=%:)"

# These are compiled only when they are needed, since every batch job starts by loading this module.
_BEFORE_A_SCRIPT = r"\b(ba|da|z)?sh( -\S+)* -[a-z]*c$"
_BEFORE_A_VARIABLE = r"\benv( -u ?\w+| \w+=\S*)*$"
_IS_SHELL = rb"#!.*\b(ba|da|z)?sh\b|(?!#!)"
_READ = rb"(?<!\\)\$(?:PYTHONPATH\b|\{PYTHONPATH\})"
_AS_ONE_FOLDER = rb"\$PYTHONPATH\"?/|\$\{PYTHONPATH(\}\"?/|[%/])"
_PART = rb"""(?xms)
    (?<!\S)\#[^\n]* | \\. | '[^']*'                                             # These are only text,
    | (?<!<)<<-?[ \t]*['"\\]?(?P<end>[A-Za-z_]\w*) .*? (?:^\t*(?P=end)$|\Z)     # as is a here-document.
    | (?P<assignment>
        (?:^|[;&(]) [ \t]* (?:(?:export|env|-u[ \t]*\w+|time|then|else|do|\w+=[^\s;&(]*)[ \t]+){0,20}
        PYTHONPATH= (?!["']*(?:[\s;&]|\Z)) (?![^\s;&(]*(?:PYTHONPATH|PHALANX_ADAPTERS))
    )
    | PYTHONPATH=(?:"[^"]*"|[^\s;&("'])*                                        # This passes it on.
    | (?P<may_read>"(?:\\.|[^"\\])*" | READ)
""".replace(b"READ", _READ)
_ASSIGNMENT_IN_MAKE = rb"""(?xm)
    (?: ^(?:export\ +)?PYTHONPATH\ *:?=\ * (?=\S) (?!.*PYTHONPATH)              # This sets make's variable,
      | (?:^\t[@-]*|[;&=]\ +) (?:(?:export|env|-u\ *\w+|\w+=\S*)\ +){0,20}
        PYTHONPATH= (?=[^\s;&]) (?!\S*PYTHONPATH) )                             # and this sets a command's.
"""
_READ_IN_MAKE = rb"(?m)^(?!.*PYTHONPATH *:?=).*\$[({]?PYTHONPATH|PYTHONPATH[)}]/"


def is_replaced_by(script: bytes) -> bool:
    if b"PYTHONPATH=" not in script or not re.match(_IS_SHELL, script):
        return False
    return any(part["assignment"] for part in re.finditer(_PART, script))


def is_replaced_by_makefile(text: bytes) -> bool:
    return bool(re.search(_ASSIGNMENT_IN_MAKE, text))


def mend_makefile(text: bytes) -> bytes:
    return text if re.search(_READ_IN_MAKE, text) else re.sub(_ASSIGNMENT_IN_MAKE, _OURS_IN_MAKE, text)


def mend_script(script: bytes) -> bytes:
    """Where the script reads the variable, as the name of one folder perhaps, it still gets its own value."""
    if not (is_replaced_by(script) or (re.search(_AS_ONE_FOLDER, script) and re.match(_IS_SHELL, script))):
        return script
    mended = re.sub(_PART, _mended, script)
    return script if re.search(_AS_ONE_FOLDER, mended) else mended  # It does so in quotes, or the like.


def mend_command(command: Sequence[str], adapters: str) -> Iterator[str]:
    """Do the same for the text of `sh -c`, and for the variables that `env` sets."""
    for number, word in enumerate(command):
        before = " ".join(command[max(0, number - WORDS_BEFORE_MAX) : number])
        if "PYTHONPATH" not in word:
            yield word
        elif re.search(_BEFORE_A_SCRIPT, before):
            yield os.fsdecode(mend_script(os.fsencode(word)))
        elif re.search(_BEFORE_A_VARIABLE, before):
            yield re.sub(r"^PYTHONPATH=(?=.)", lambda name: f"{name[0]}{adapters}:", word)
        else:
            yield word


def _mended(part: re.Match[bytes]) -> bytes:
    if part["assignment"]:
        return part[0] + _OURS
    if part["may_read"] and b"PYTHONPATH=" not in part[0]:
        return re.sub(_READ, _WITHOUT_OURS, part[0])
    return part[0]
