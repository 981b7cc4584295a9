from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import run_python, skip_if_the_interpreter_cannot_run


@pytest.mark.sweep
def test_two_ranks(tmp_path):
    def run(rank):
        script = Path(__file__).with_name("two_ranks.py")
        environment = {"TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return run_python(script, rank, tmp_path / "store", **environment)

    with ThreadPoolExecutor(2) as pool:
        for finished in pool.map(run, range(2)):
            skip_if_the_interpreter_cannot_run(finished)
            assert finished.returncode == 0, finished.stderr
