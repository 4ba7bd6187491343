import math

from hypothesis import given
from hypothesis import strategies as st

from inferq_shared.store.suspects import MAX_SOLO_CRASHES, Suspicion, after_loss
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.isolation import Isolation


@given(st.integers(1, 128), st.randoms(use_true_random=False))
def test_halving_finds_the_one_job_that_crashes_its_worker_and_fails_no_other(count, rng):
    jobs, poison, crashes = dict.fromkeys(range(count), Suspicion()), rng.randrange(count), 0
    while max(job.solo_crashes for job in jobs.values()) < MAX_SOLO_CRASHES:
        attempts = {Attempt(None, jobs[n]): n for n in rng.sample(list(jobs), len(jobs))}
        started = [attempts[attempt] for attempt in Isolation().admit(attempts)]
        if poison in started:
            held = [job._replace(suspect_started=bool(job.group_limit) and n in started) for n, job in jobs.items()]
            jobs, crashes = dict(zip(jobs, after_loss(held, crashed=True), strict=True)), crashes + 1
        else:
            jobs = {n: job for n, job in jobs.items() if n not in started}
    assert [n for n, job in jobs.items() if job.solo_crashes] == [poison]
    assert crashes <= 2 + math.ceil(math.log2(count)) + MAX_SOLO_CRASHES


def test_a_job_that_takes_the_whole_installation_down_fails_in_the_end():
    job, stops = Suspicion(), 0
    while job.solo_crashes < MAX_SOLO_CRASHES:
        (job,), stops = after_loss([job._replace(suspect_started=bool(job.group_limit))], crashed=False), stops + 1
    assert stops == 25
