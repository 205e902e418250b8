import subprocess
import sys

from tests.support.paths import ROOT


def test_no_random_grammar_hangs_leaks_or_crashes():
    command = [sys.executable, "-m", "tests.chat.grammar.fuzz", "0", "60"]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout[-30:] + child.stderr
    assert child.stdout.count("served") > 30
    assert child.stdout.count("refused") > 5
