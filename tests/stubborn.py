"""The scripted engine, in a worker that finishes a job even after losing its lease: `engine = "stubborn:load"`.

A real worker does so only if its answer ends before its next heartbeat. Each attempt to store a result makes the file
`stored` in the worker's folder.
"""

from pathlib import Path

import scripted
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.leases import Leases


def load(settings, share):
    store = Leases.store

    def store_and_note(leases, attempts):
        store(leases, attempts)
        if any(attempt.outcome.result().result for attempt in attempts):
            Path("stored").touch()

    Attempt.hand_back, Leases.store = lambda attempt: None, store_and_note
    return scripted.load(settings, share)
