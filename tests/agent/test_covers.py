"""The copies that cover a job's files, which all of its nodes make in one shared folder."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from phalanx.job import fence
from phalanx_agent.supervisor.code.covers import Covers
from phalanx_agent.supervisor.privileged import Preparer

NODES, FILES = 4, 20


def test_no_node_replaces_a_copy_that_another_may_have_mounted(tmp_path):
    launch = SimpleNamespace(workdir=str(tmp_path), checkpoint_dir=str(tmp_path), container=None)
    names, together = [f"{number}.py" for number in range(FILES)], threading.Barrier(NODES, timeout=60)
    (private := tmp_path / fence.PRIVATE).mkdir()
    for name in names:
        (tmp_path / name).write_text("edited")

    def start_node(_):
        covers, opened = Covers(launch, Preparer(None)), []
        for name in names:
            together.wait()
            covers.add(name, b"submitted")
            opened.append(os.open(covers.overlays[-1].source, os.O_RDONLY))
        return opened

    with ThreadPoolExecutor(NODES) as nodes:
        descriptors = [each for opened in nodes.map(start_node, range(NODES)) for each in opened]

    seen = [(os.fstat(each).st_nlink, os.read(each, 99)) for each in descriptors]
    for each in descriptors:
        os.close(each)
    assert seen == [(1, b"submitted")] * NODES * FILES
    assert sum(each.is_file() for each in private.rglob("*")) == FILES
