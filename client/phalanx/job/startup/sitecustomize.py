"""An agent puts this on each job's PYTHONPATH, so any Python runs it, and even Python 2 must parse it."""

import os
import sys

if __name__ == "sitecustomize" and hasattr(sys, "addaudithook"):
    __import__("_phalanx_startup").start()
elif __name__ == "sitecustomize":
    # A Python before 3.8 is left as it was, with the `sitecustomize` that this one hides.
    sys.path[:] = [each for each in sys.path if not os.path.isdir(os.path.join(each, "_phalanx_startup"))]
    _ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = _ours
