"""Gives unchanged training scripts what `phalanx.job` gives: reports, saves on request, and an exact resume.

`startup/adapting.py` waits for a framework to be imported, and then calls `install` in the module that is
named after it. The adapters import only the standard library and their framework. `run.py` has what those for
Trainer and Lightning share.
"""
