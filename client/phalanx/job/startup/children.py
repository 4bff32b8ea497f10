"""A launcher that gives its workers another PYTHONPATH would cost them their adapters, so we add ours."""

import os

from . import events

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__))

_open = open  # A job may replace it, as tests do.


def with_ours(folders: str) -> str:
    return folders if _OURS in folders else _OURS + (folders and os.pathsep + folders)


def pass_on() -> None:
    putenv = os.putenv

    def put(name: "Any", value: "Any") -> None:
        """`os.environ` keeps the value that the script has set."""
        putenv(name, with_ours(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)

    def on_command(words: "list[Any]", env: object) -> None:
        if "PYTHONPATH" in (env if type(env) is dict else os.environ) and _takes_it_for_a_folder(words):
            if env is None:
                putenv("PYTHONPATH", os.environ["PYTHONPATH"])
        elif type(env) is dict and "PHALANX_ADAPTERS" in env:
            env["PYTHONPATH"] = with_ours(os.fsdecode(env.get("PYTHONPATH", "")))

    os.putenv = put
    events.listen("os.system", lambda line: on_command([line], None))
    events.listen("subprocess.Popen", lambda _, words, __, env: on_command(words, env))


def _takes_it_for_a_folder(words: "list[Any]") -> bool:
    """Whether a command, or a script that it names, has $PYTHONPATH at the start of a path."""
    texts = [b" ".join(map(os.fsencode, words))]
    for word in texts[0].split()[:100]:
        if word.endswith(b".sh") and os.path.isfile(word):
            with _open(word, "rb") as script:
                texts.append(script.read(1 << 20))
    return any(b"$PYTHONPATH/" in each.translate(None, b'{}"') for each in texts)
