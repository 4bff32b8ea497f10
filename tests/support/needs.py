import os

import pytest


def need(condition, reason):
    """Skip a test that lacks something on a user's machine. In CI nothing may be missing."""
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
