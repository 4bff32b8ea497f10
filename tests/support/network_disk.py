import contextlib
import shutil
import subprocess

import pytest

from tests.support.needs import need


@contextlib.contextmanager
def over_the_network(folder, mount_point, *flags):
    """Show a folder as a node sees it. A change to the folder itself is like one from another host."""
    need(shutil.which("bindfs"), "bindfs is not installed")
    if subprocess.run(
        ["bindfs", *flags, "-o", "attr_timeout=0,entry_timeout=0", folder, mount_point]
    ).returncode:
        pytest.skip("this kernel or account cannot use FUSE")
    try:
        yield mount_point
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)
