import subprocess
import sys
import zipfile
from pathlib import Path

import httpx

from harness import content
from scripted import chat

ROOT = Path(__file__).parents[2]


def test_the_wheel_alone_serves_a_job_and_the_dashboard_and_asks_for_no_torch(tmp_path, new_stack, monkeypatch):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    requirements = next(site.glob("*.dist-info/METADATA")).read_text("utf-8").splitlines()
    assert all("extra ==" in line for line in requirements if line.startswith("Requires-Dist: torch"))
    monkeypatch.setenv("PYTHONPATH", str(site))
    stack = new_stack()
    assert content(stack.start().run(chat("packed"))) == "packed"
    assert "<title>inferq" in httpx.get(stack.url).text
    where = [sys.executable, "-c", "import inferq_api; print(inferq_api.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(site))
