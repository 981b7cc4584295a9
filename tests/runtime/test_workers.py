import functools
import operator
import time

from tests.support import run_python
from tritongemm.runtime import workers


def test_a_future_ends_even_if_its_job_fails_or_is_cancelled(tmp_path):
    failing = workers.submit(functools.partial(operator.truediv, 1, 0))
    working = workers.submit((tmp_path / "done").touch)
    endless = workers.submit(functools.partial(time.sleep, 1000))
    assert failing.result() is working.result() is None
    assert (tmp_path / "done").exists()
    workers.cancel()
    assert endless.result() is None


def test_jobs_outlive_a_short_program_and_never_run_its_script(tmp_path):
    script, runs, done = (tmp_path / name for name in ("script.py", "runs", "done"))
    script.write_text(f"""
import pathlib, time
from tritongemm.runtime import workers
print("ran", file=open({str(runs)!r}, "a"))
workers.submit(pathlib.Path({str(done)!r}).touch)
time.sleep(0.2)
""")
    assert run_python(script).returncode == 0
    deadline = time.monotonic() + 120
    while not done.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert done.exists()
    assert runs.read_text() == "ran\n"
