import pytest
from c_jobs import Job


@pytest.fixture
def open_job(start_daemon):
    """Opens jobs, and ends them before any daemon of the test's own stops."""
    jobs = []

    def open_one(*arguments, **options):
        jobs.append(Job(*arguments, **options))
        return jobs[-1]

    yield open_one
    for job in jobs:
        if job.handle:
            job.close()
