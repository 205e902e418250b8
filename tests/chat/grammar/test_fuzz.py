import os
import subprocess
import sys

from tests.support.paths import ROOT


def fuzzed(first, count):
    command = [sys.executable, "-m", "tests.chat.grammar.fuzz", str(first), str(count)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    child = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout[-30:] + child.stderr
    return child.stdout


def test_no_random_grammar_hangs_leaks_or_crashes():
    outcomes = fuzzed(0, 60)
    assert outcomes.count("served") > 30
    assert outcomes.count("refused") > 5


def test_a_pattern_that_passes_its_trial_and_later_needs_a_vast_search_ends_its_reply():
    assert fuzzed(2732, 1) == "2732 refused\n"  # a look-ahead beside a{1000000,}
