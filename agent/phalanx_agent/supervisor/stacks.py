"""Reading a dump of Python's faulthandler, and judging whether its main thread waits for other ranks."""

import re
from typing import NamedTuple

CALLS_CHARS_MAX = 512

_THREAD = r"(?:(?:Current thread|Thread) 0x[ -~]*|Stack )\(most recent call first\):"
_FRAME = r'  File "([ -~]*)", line (\d{1,9}|\?\?\?) in ([ -~]*)'
_THREADS_MAX = 100  # Where faulthandler stops, before it has reached the main thread.

# The rest are compiled when they are needed, which for most supervisors is never.
_PLUMBING = r"/(threading|contextlib|queue|selectors|socket|ssl|torch/_ops|torch/futures/\w+)\.py$"
_SOCKETS = r"/(selectors|socket)\.py$"
_NOT_PEERS = r"/torch/utils/data/|/(subprocess|http/client|distributed/checkpoint/filesystem)\.py$|/urllib3?/"
_PEER_FILES = (
    r"/torch/(distributed|autograd)/|/torch/nn/parallel/distributed\.py$|/phalanx/job/star\.py$"
    r"|/(\w*nccl\w*|horovod|mpi4py|deepspeed/comm|multihost_utils)(/|\.py$)"
)
_PEER_VERBS = (
    r"barrier|all_?reduce|all_?gather|reduce_scatter|all_?to_?all|broadcast|synchronize|block_until_ready"
    r"|recv|recv_into|recvfrom"
)
# A device runs its work in order, so whatever reads a result waits for the collectives before it.
_PEER_LINES = (
    rf"\b({_PEER_VERBS}|select)\(|\.(item|cpu|tolist|backward)\(|\b(work|handle|req|request)\w*\.wait\("
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Stack(NamedTuple):
    frames: list[Frame]  # Of the main thread, innermost first.
    text: str  # Of all threads, the main one first.

    @property
    def calls(self) -> str:
        return " < ".join(frame.function for frame in self.frames)[:CALLS_CHARS_MAX]

    @property
    def is_spawning(self) -> bool:
        """Whether it is waiting in `torch.multiprocessing.spawn`, so that its children are the ranks."""
        return any(
            frame.function == "join" and frame.file.endswith("/torch/multiprocessing/spawn.py")
            for frame in self.frames
        )

    def is_communicating(self, source_line: str = "") -> bool:
        """A call into C leaves no frame, and shows only in the `source_line` of the innermost one."""
        if not self.frames or any(re.search(_NOT_PEERS, frame.file) for frame in self.frames):
            return False
        caller = next((each for each in self.frames if not re.search(_PLUMBING, each.file)), self.frames[0])
        return bool(
            re.search(_SOCKETS, self.frames[0].file)
            or re.search(_PEER_FILES, caller.file)
            or re.fullmatch(rf"_*({_PEER_VERBS})_*", caller.function)
            or re.search(_PEER_LINES, source_line.partition("#")[0])
        )


def parse(dump: bytes) -> Stack:
    """Lines that other threads printed meanwhile are left out."""
    threads: list[list[Frame]] = []
    for line in dump.decode(errors="replace").split("\n"):
        if re.fullmatch(_THREAD, line):
            threads.append([])
        elif threads and (frame := re.fullmatch(_FRAME, line)):
            threads[-1].append(Frame(frame[1], int(frame[2]) if frame[2].isdigit() else 0, frame[3]))
    main = threads.pop() if 0 < len(threads) < _THREADS_MAX else []  # The newest thread comes first.
    parts = [_describe("Main thread", main), *(_describe("Another thread", frames) for frames in threads)]
    return Stack(main, "\n".join(filter(None, parts)))


def shorten(text: str, chars_max: int) -> str:
    return text if len(text) <= chars_max else text[: chars_max - 6].rpartition("\n")[0] + "\n  ...\n"


def _describe(title: str, frames: list[Frame]) -> str:
    lines = "".join(f'  File "{file}", line {line} in {function}\n' for file, line, function in frames)
    return lines and f"{title} (most recent call first):\n{lines}"
