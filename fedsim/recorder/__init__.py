"""Records a training that knows nothing of fedsim, for `fedsim assess`.

This package is copied onto the path of the user's own Python, where a `sitecustomize` starts it in
every process, as coverage.py does. So it imports only the standard library, itself by relative
names, and what the app has already imported. It only watches: it draws no random number, changes
no tensor, and lets no error of its own reach the app.

`hooks.py` says where it listens, `turn.py` what it notes of one update, and `journal.py` what it
leaves on disk. `fedsim/experiments/assess/` turns that into a run folder.
"""
