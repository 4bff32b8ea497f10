"""Making an attempt run the code that was submitted, whatever has been edited since.

`submitted.py` decides which files the job must see as they were when it starts, and `new_edits.py` while it
runs. `covers.py` mounts their copies, and `scripts.py` has some covered from the start. A file that
a job has written is output, and is left alone: `writers.py` tells which those are, on the word of
`witness.py`. `used.py` keeps the files that only the running job reveals. Where nothing can be done,
`pauses.py` says why the job must stop.
"""
