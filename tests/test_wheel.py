"""The wheel holds everything, and serves the demo from outside the checkout."""

import subprocess
import sys
import zipfile

from tests.support.paths import ROOT
from tests.support.serving import serve

SOURCE = ROOT / "src"


def test_the_wheel_holds_every_source_file_and_serves_the_demo(tmp_path, monkeypatch):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
        packed = {name for name in wheel.namelist() if name.startswith("clover_serve/")}
    files = [path for path in (SOURCE / "clover_serve").rglob("*") if path.is_file()]
    assert packed == {
        path.relative_to(SOURCE).as_posix() for path in files if path.suffix != ".pyc" and path.name[0] != "."
    }

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site))
    where = [sys.executable, "-c", "import clover_serve; print(clover_serve.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(site))
    with serve("--model", "demo") as server:
        reply = server.client.chat.completions.create(
            model="demo", messages=[{"role": "user", "content": "Who are you?"}]
        )
        assert "toy" in reply.choices[0].message.content
        assert server.http.get("/").text.lower().startswith("<!doctype html")
        assert server.http.get("/health").json()["kernels"] != "reference"
