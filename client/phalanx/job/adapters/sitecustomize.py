"""Installs an adapter when its framework is imported, names the job's code, and lets a restart begin warm.

Every Python that a job starts runs this file, so it imports nothing that Python has not loaded already. It
hides any other `sitecustomize`, and so runs that one too.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, BinaryIO

_PACKAGE = "_phalanx_job"
_ADAPTERS = {
    "transformers.trainer": "trainer",
    "transformers.training_args": "launchers",
    "accelerate.commands.launch": "launchers",
    "accelerate.accelerator": "accelerate",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "jax.distributed": "jax",
    "orbax.checkpoint.checkpoint_manager": "jax",
}
_RUN_AS_MAIN = "accelerate.commands.launch"
_INSTALLED = ("/site-packages/", "/dist-packages/")
_MAY_BE_KEPT_LATER = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".conf")
_AS_LINES = str.maketrans(";&|", "\n\n\n")
_WORTH_WARMING = ("torch", "jax")
_ANSWER_WAIT_S = 60.0

_open = open  # A job may replace it, as tests do.
_listeners: "dict[str, list[Callable[..., None]]]" = {}
_history: "list[object]" = []
_seen_names: "set[str]" = set()
_seen_variables: "dict[bytes, bytes]" = dict(os.environ._data)  # type: ignore[attr-defined]
_start_variables: "dict[str, str]" = {}  # This is emptied once the recording has begun.
_waiting_adapters: "list[tuple[str, object]] | None" = None  # A warm parent leaves them to its forks.


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        _note_import(name)
        if name not in _ADAPTERS:
            return None
        for finder in sys.meta_path:
            find = getattr(finder, "find_spec", None)
            spec = find(name, path, target) if find and not isinstance(finder, _Finder) else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self.__dict__.get("_loader"), name)

    def get_code(self, name: str) -> object:
        """`python -m` calls this, and would run a copy of the module that no adapter has seen."""
        if name == _RUN_AS_MAIN:
            return compile("from " + name + " import main; main()", name, "exec")
        return self._loader.get_code(name)  # type: ignore[attr-defined]

    def exec_module(self, module: object) -> None:
        name = vars(module)["__name__"]
        if name != _RUN_AS_MAIN:  # After a warm start, `python -m` finds that one loaded already.
            vars(module)["__loader__"] = vars(module)["__spec__"].loader = self._loader
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        if _waiting_adapters is None:
            _install(name, module)
        else:
            _waiting_adapters.append((name, module))


def _install(name: str, module: object) -> None:
    try:
        __import__(_PACKAGE + ".adapters." + _ADAPTERS[name], fromlist=["install"]).install(module)
    except Exception as error:
        _warn("its adapter for " + name + " could not be installed: " + repr(error))


def _note_import(name: str) -> None:
    """Keep the history from which a warm parent repeats this process's imports."""
    if name in _seen_names:  # A library may look for a missing module at every step.
        return
    _seen_names.add(name)
    if (variables := os.environ._data) != _seen_variables:  # type: ignore[attr-defined]
        for key in sorted({key for key, _ in variables.items() ^ _seen_variables.items()}):
            _history.append((os.fsdecode(key), os.environ.get(os.fsdecode(key))))
        _seen_variables.clear()
        _seen_variables.update(variables)
    _history.append(name)
    if name in _WORTH_WARMING and _start_variables:
        _begin_recording()


def _begin_recording(is_cold: bool = True) -> None:
    variables = dict(_start_variables)
    _start_variables.clear()
    warm = __import__(_PACKAGE + ".warm", fromlist=["recording", "recipes"])
    if is_cold and warm.recipes.command():
        warm.recipes.report("cold no process had its imports loaded")
    warm.recording.begin(_history, variables)


def _name_code() -> None:
    """Tell the supervisor of each file that this process runs, so that it runs the submitted one."""
    try:
        if "PHALANX_IN_SESSION" in os.environ:
            return
        mailbox = os.path.dirname(os.environ["PHALANX_REPORTS"])
        # Its first line has the time of the submission, and each kept setting's folder's inode and name.
        with open(mailbox + "/usable", "rb") as answers:
            time_text, _, names = answers.readline()[:-1].partition(b" ")
        submitted_ns, settings = int(time_text), set(os.fsdecode(names).split("/"))
    except (KeyError, OSError, ValueError):  # Nobody listens unless the job's code is kept.
        return
    base_names, outputs = {each.partition(" ")[2] for each in settings}, set()
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
    stats_of, standard = loader.path_stats, os.path.dirname(os.__file__) + "/"

    def path_stats(self: object, path: str) -> object:
        """Each import of a source file calls this, and it is in no traceback of a syntax error."""
        is_installed = str(path).startswith(standard) or any(each in str(path) for each in _INSTALLED)
        if not (is_installed or str(getattr(self, "name", "")).startswith(("phalanx", _PACKAGE))):
            _name_file(path, mailbox, submitted_ns)
        return stats_of(self, path)

    def on_open(path: object, _: object, flags: int) -> None:
        if type(path) is str and flags & os.O_ACCMODE != os.O_RDONLY:
            declare(path)
        elif type(path) is str and path.rpartition("/")[2] in base_names and is_input(_identity(path)):
            # Settings are often read long after the start, when a sweep has written the next job's.
            _name_file(path, mailbox, submitted_ns, only_if_new=True)

    def is_input(key: str) -> bool:
        return key in settings and key not in outputs

    def on_command(line: str) -> None:
        for command in line[:10_000].translate(_AS_LINES).splitlines():
            words = command.replace(">", " > ").split()
            for number, word in enumerate(words[1:]):
                if words[number] in (">", "tee"):
                    declare(word)
            if not {"cp", "mv", "-i"}.isdisjoint(words) and "python" not in command:
                declare(words[-1])

    def declare(path: str) -> None:
        """Say that this job writes the file, for a node that cannot tell by itself."""
        is_code = path.endswith(_MAY_BE_KEPT_LATER) and not any(each in path for each in _INSTALLED)
        key = _identity(path) if is_code or path.rpartition("/")[2] in base_names else ""
        if (
            key
            and "\n" not in key
            and key not in outputs
            and _send(mailbox + "/writes", os.fsencode(key + "\n"))
        ):
            outputs.add(key)

    loader.path_stats = path_stats
    _listen("open", on_open)
    _listen("os.rename", lambda _, target, *__: declare(os.fsdecode(target)))
    _listen("os.system", lambda line: on_command(os.fsdecode(line)))
    _listen("subprocess.Popen", lambda _, words, *__: on_command(" ".join(map(os.fsdecode, words))))
    _send(mailbox + "/writes", b"\n")
    for word in getattr(sys, "argv", [])[:100]:
        if os.path.isfile(path := word.rpartition("=")[2]):
            _name_file(path, mailbox, submitted_ns)


def _identity(path: str) -> str:
    """This is the same through any link or mount, and after an editor has replaced the file."""
    folder, name = os.path.split(path)
    try:
        return str(os.stat(folder or ".").st_ino) + " " + name
    except (OSError, ValueError):
        return ""


def _name_file(path: str, mailbox: str, submitted_ns: int, only_if_new: bool = False) -> None:
    """A file that is newer than the submission may be an edit, so wait for the supervisor's word on it."""
    try:
        # Opening it makes an NFS client ask the server again. The audit hook ignores a path of bytes.
        with _open(os.fsencode(path), "rb", 0) as file:
            changed_ns, path = os.fstat(file.fileno()).st_ctime_ns, os.path.join(os.getcwd(), path)
        is_new = changed_ns > submitted_ns
        if "\n" in path or "/.phalanx/" in path or (only_if_new and not is_new):
            return
        line = b"%d %s\n" % (changed_ns, os.fsencode(path))
        if _send(mailbox + "/uses", line) and is_new:
            with _open(mailbox + "/usable", "rb") as answers:
                _wait_for(line, answers)
    except (OSError, ValueError):
        return


def _send(fifo: str, line: bytes) -> bool:
    try:
        descriptor = os.open(os.fsencode(fifo), os.O_RDWR | os.O_NONBLOCK)
        try:
            return bool(os.write(descriptor, line))
        finally:
            os.close(descriptor)
    except OSError:
        return False


def _wait_for(line: bytes, answers: "BinaryIO") -> None:
    import time

    said, deadline = answers.read(), time.monotonic() + _ANSWER_WAIT_S
    while line not in said and time.monotonic() < deadline:
        time.sleep(0.002)
        said += answers.read()


def _with_ours(folders: str) -> str:
    here = os.path.dirname(__file__)
    return folders if here in folders else here + (folders and os.pathsep + folders)


def _pass_on_to_children() -> None:
    """A launcher that gives its workers another PYTHONPATH would cost them their adapters."""
    putenv = os.putenv

    def put(name: "Any", value: "Any") -> None:
        """`os.environ` keeps the value that the script has set."""
        putenv(name, _with_ours(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)

    def on_command(words: "list[Any]", env: object) -> None:
        if "PYTHONPATH" in (env if type(env) is dict else os.environ) and _takes_it_for_a_folder(words):
            if env is None:
                putenv("PYTHONPATH", os.environ["PYTHONPATH"])
        elif type(env) is dict and "PHALANX_ADAPTERS" in env:
            env["PYTHONPATH"] = _with_ours(os.fsdecode(env.get("PYTHONPATH", "")))

    os.putenv = put
    _listen("os.system", lambda line: on_command([line], None))
    _listen("subprocess.Popen", lambda _, words, __, env: on_command(words, env))


def _takes_it_for_a_folder(words: "list[Any]") -> bool:
    """Whether a command, or a script that it names, has $PYTHONPATH at the start of a path."""
    texts = [b" ".join(map(os.fsencode, words))]
    for word in texts[0].split()[:100]:
        if word.endswith(b".sh") and os.path.isfile(word):
            with _open(word, "rb") as script:
                texts.append(script.read(1 << 20))
    return any(b"$PYTHONPATH/" in each.translate(None, b'{}"') for each in texts)


def _listen(event: str, listener: "Callable[..., None]") -> None:
    """One audit hook serves them all, since each is called for every event."""
    if not _listeners:
        sys.addaudithook(_audit)
    _listeners.setdefault(event, []).append(listener)


def _audit(event: str, details: "tuple[Any, ...]") -> None:
    try:
        if event in _listeners:
            for listener in _listeners[event]:
                listener(*details)
    except Exception:  # Python may be shutting down, or a test may have replaced a part of `os`.
        return


def _start() -> None:
    global _waiting_adapters
    # phalanx-adapters.pth may have led here, and a warm parent must find the way too.
    os.environ["PYTHONPATH"] = _with_ours(os.environ.get("PYTHONPATH", ""))
    can_be_warm = hasattr(sys, "orig_argv") and "PHALANX_JOB_ID" in os.environ
    is_parent = "PHALANX_WARM_PARENT" in os.environ
    if can_be_warm and "PHALANX_WARM" in os.environ:
        __import__(_PACKAGE + ".warm.stub", fromlist=["stub"]).try_warm_start()
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    _run_the_hidden_one()
    if is_parent:
        _waiting_adapters = []
        try:
            _history[:], started_with = __import__(_PACKAGE + ".warm.parent", fromlist=["serve"]).serve()
        except BaseException:
            os._exit(1)  # Python would go on, and run the script.
        waiting, _waiting_adapters = _waiting_adapters, None
        _start_variables.update(started_with)
        _seen_variables.clear()
        _seen_variables.update(os.environ._data)  # type: ignore[attr-defined]
        _begin_recording(is_cold=False)
        for name, module in waiting:
            _install(name, module)
    elif can_be_warm:
        _start_variables.update(os.environ)
    _pass_on_to_children()
    _name_code()


def _warn(text: str) -> None:
    sys.stderr.write("phalanx: " + text + "\n")
    line = b"warning " + " ".join(text.split()).encode("ascii", "replace")[:1000] + b"\n"
    _send(os.environ.get("PHALANX_REPORTS", ""), line)


def _run_the_hidden_one() -> None:
    here = os.path.dirname(__file__)
    others = [each for each in sys.path if os.path.abspath(each) != here]
    for finder in sys.meta_path:
        if getattr(finder, "__name__", "") == "PathFinder":
            spec = finder.find_spec("sitecustomize", others)
            if spec is not None and spec.loader is not None:
                import importlib.util

                sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _start()
