"""The real agents, started by `clover-serve launch` in an empty home.

Pi runs wherever it is installed. The others are heavy, and run only from scripts/check-agents.
"""

import json
import os
import subprocess
from dataclasses import dataclass, field
from itertools import pairwise

import pytest

from clover_serve.clients.agents import hermes
from clover_serve.clients.agents.base import ServerDetails, own_folder
from tests.support.paths import ROOT
from tests.support.programs import program
from tests.support.scripted_model import CONTEXT, scripted_model, write_mini_model, write_qwen_model
from tests.support.serving import COMMAND

KEY = "s3$ame{!}"  # with what the agents' settings treat as syntax
FIRST, SECOND, ANSWER = "Please mend the note.", "Thank you for that.", "The note is mended."
QWEN = ROOT.parent / "shared" / "real" / "qwen3.6"  # not part of the repository
HEAVY = {"opencode", "codex", "hermes", "openclaw"}
CHOSEN = os.environ.get("CLOVER_TEST_PROGRAMS", "").split()


@dataclass
class Case:
    arguments: tuple[list[str], list[str]]  # before the message: to start a conversation, and to continue it
    tool: str
    parameters: dict  # NOTE stands for the file's path
    settings: dict[str, str]  # the user's own files, which must not change
    env: dict[str, str] = field(default_factory=dict)
    profile: dict[str, str] = field(default_factory=dict)  # files in the profile that the launcher makes
    sends_status: bool = False  # whether every request ends with a message that the next one removes

    def shared(self, prompt):
        """How many of a prompt's tokens the next one must find in the cache."""
        starts = [index for index, token in enumerate(prompt) if token == prompt[0]]  # of the messages
        return starts[-2] if self.sends_status else len(prompt) - 7


CODEX_SETTINGS = """\
model = "the-users-own"
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
[features]
plugins = false
apps = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
api_key_model_discovery = false
"""
OPENCODE_SWITCHES = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE")
OPENCODE_SETTINGS = {"$schema": "https://opencode.ai/config.json", "model": "own/own", "share": "disabled"}
EDITS = {"path": "NOTE", "edits": [{"oldText": "wasps", "newText": "bees"}]}
CASES = {
    "pi": Case(
        (["-p"], ["-c", "-p"]),
        "edit",
        EDITS,
        {".pi/agent/settings.json": '{"defaultProvider": "own", "defaultModel": "own"}'},
        {"PI_OFFLINE": "1"},
    ),
    "opencode": Case(
        (["run"], ["run", "-c"]),
        "edit",
        {"filePath": "NOTE", "oldString": "wasps", "newString": "bees"},
        {".config/opencode/opencode.json": json.dumps(OPENCODE_SETTINGS)},
        {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_SWITCHES},
    ),
    "codex": Case(
        (["exec"], ["exec", "resume", "--last"]),
        "exec_command",
        {"cmd": "echo 'Honey comes from bees.' > NOTE"},
        {".codex/config.toml": CODEX_SETTINGS},
    ),
    "hermes": Case(
        (["chat", "-Q", "-q"], ["chat", "-c", "-Q", "-q"]),
        "patch",
        {"mode": "replace", "path": "NOTE", "old_string": "wasps", "new_string": "bees"},
        {".hermes/config.yaml": "model: {default: the-users-own}\n"},
        profile={
            "config.yaml": "model_catalog: {enabled: false}\n"
            "security: {allow_lazy_installs: false, tirith_enabled: false}\n"
        },
    ),
    "openclaw": Case(
        (["agent", "--local", "--agent", "main", "--session-id", "demo", "--message"],) * 2,
        "edit",
        EDITS,
        {".openclaw/openclaw.json": '{"agents": {"defaults": {"model": {"primary": "own/own"}}}}'},
        {"OPENCLAW_NO_AUTO_UPDATE": "1"},
        {
            "openclaw.json": '{"update": {"checkOnStart": false}, "models": {"catalogRefresh": {"enabled": false}}}'
        },
        sends_status=True,
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted") / "model"
    # The real tokenizer is slow to load, so Pi alone does without it.
    if QWEN.exists() and HEAVY.intersection(CHOSEN):
        write_qwen_model(folder, QWEN)
    else:
        write_mini_model(folder)
    with scripted_model(folder, KEY) as running:
        yield running


def script_for(case, note):
    values = {name: v if isinstance(v, str) else json.dumps(v) for name, v in case.parameters.items()}
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    call = f"<tool_call>\n<function={case.tool}>\n{parameters}</function>\n</tool_call>"

    def script(prompt):
        thought = "I see.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        if "<tools>" not in prompt:
            return thought + "A title"
        return thought + (ANSWER if "<tool_response>" in prompt else call.replace("NOTE", str(note)))

    return script


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("agent", CASES)
def test_the_agent_edits_a_file_and_its_next_turns_hit_the_cache(request, tmp_path, monkeypatch, agent):
    if agent in HEAVY and agent not in CHOSEN:
        pytest.skip("scripts/check-agents runs this agent")
    program(agent)
    url, engine = request.getfixturevalue("server")
    case, home, project = CASES[agent], tmp_path / "home", tmp_path / "project"
    write_files(home, case.settings)
    write_files(project, {"note.txt": "Honey comes from wasps.\n"})
    monkeypatch.setenv("CLOVER_HOME", str(home / "clover"))
    add_to_profile(agent, case.profile)
    env = {name: os.environ[name] for name in ("PATH", "CLOVER_HOME")} | case.env
    env |= {
        "HOME": str(home),
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": str(ROOT / "src"),
        "CLOVER_API_KEY": KEY,
    }
    subprocess.run(["git", "init", "--quiet", project], env=env, check=True)
    engine.script, engine.turns = script_for(case, project / "note.txt"), []

    for arguments, message in zip(case.arguments, (FIRST, SECOND), strict=True):
        command = [*COMMAND, "launch", agent, "--url", url, "--", *arguments, message]
        done = subprocess.run(
            command,
            cwd=project,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert (done.returncode, ANSWER in done.stdout) == (0, True), done.stdout + done.stderr
        assert (project / "note.txt").read_text() == "Honey comes from bees.\n", engine.turns[-1].prompt[
            -1500:
        ]

    turns = [turn for turn in engine.turns if "<tools>" in turn.prompt]
    print(f"\n{agent}:", ", ".join(f"{t.timings.cache_n} of {len(t.request.prompt)} cached" for t in turns))
    assert len(turns) == 3
    assert FIRST in turns[2].prompt and SECOND in turns[2].prompt
    for before, after in pairwise(turns):
        assert after.timings.cache_n >= case.shared(before.request.prompt)
    assert {name: (home / name).read_text() for name in case.settings} == case.settings
    if agent in ("pi", "opencode", "openclaw"):  # these send the output limit that goes with the context
        assert turns[0].request.sampling.max_tokens == CONTEXT // 4
    if agent == "opencode":
        assert [turn.request.thinking_off for turn in engine.turns if turn not in turns] == [True]


def add_to_profile(agent, files):
    """As a user would, after a first launch has made it."""
    if agent == "hermes":
        hermes.prepare(ServerDetails("", "", "", CONTEXT), [])
    for name, text in files.items():
        with (own_folder(agent) / name).open("a") as file:
            file.write(text)
