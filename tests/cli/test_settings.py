"""What people type: the settings file, and the flags that model cards teach."""

import codecs
import math
import shlex

import pytest

from clover_serve.cli.other_servers import ADVICE
from clover_serve.cli.parsing import parse
from clover_serve.cli.server_flags import setting_parser
from clover_serve.util.errors import CloverError

SETTINGS = """\
# Mine.
model = "demo"
port = 9000
context = "128k"
api-key = "filed"
decode = "causal"
idle_unload = "10m"
switch-models = true
disk-cache = true
allow-origin = ["tauri://", "http://localhost:3000"]
temperature = 0.6

[chat-template-kwargs]
preserve_thinking = true
"""


@pytest.fixture(autouse=True)
def usual(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path))
    monkeypatch.delenv("CLOVER_API_KEY", raising=False)
    return tmp_path / "config.toml"


def values(command, *names):
    args = parse(shlex.split(command))
    return tuple(getattr(args, name) for name in names)


@pytest.mark.parametrize(
    "data",
    [SETTINGS.encode(), codecs.BOM_UTF8 + SETTINGS.replace("\n", "\r\n").encode(), SETTINGS.encode("utf-16")],
)
def test_the_file_gives_what_the_flags_would(usual, data):
    flags = parse(
        shlex.split(
            "start -m demo --port 9000 -c 131072 --api-key filed --decode causal --idle-unload 600 --switch-models "
            "--disk-cache 20 --allow-origin 'tauri://*' --allow-origin http://localhost:3000 --temp 0.6 "
            """--chat-template-kwargs '{"preserve_thinking": true}'"""
        )
    )
    usual.write_bytes(data)
    assert vars(parse(["start"])) == vars(flags) | {"words": ["start"]}


def test_flags_lie_over_the_environment_and_that_over_the_file(usual, monkeypatch):
    usual.write_text(SETTINGS)
    monkeypatch.setenv("CLOVER_API_KEY", "exported")
    monkeypatch.setenv("NI_CLOVER_DECODE", "spec")
    command = "serve other --port 8080 --decode auto --idle-unload off --allow-origin app://"
    names = ("model", "port", "decode", "api_key", "idle_unload", "allow_origin", "context")
    assert values(command, *names) == ("other", 8080, "auto", "exported", math.inf, ["app://"], 131072)


def test_clients_take_only_the_port_and_the_key_and_never_send_it_elsewhere(usual):
    usual.write_text(SETTINGS)
    assert values("launch pi -- -t", "port", "api_key", "model", "context") == (9000, "filed", None, None)
    assert values("chat --url http://127.0.0.1:1 Hi", "api_key", "message") == (None, "Hi")


def test_a_path_in_the_file_starts_from_its_folder(tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "other.toml").write_text('model = "pack"\ndrafter = "some/repo"')
    assert values(f"--config {tmp_path}/other.toml", "model", "drafter") == (
        str(tmp_path / "pack"),
        "some/repo",
    )
    with pytest.raises(CloverError, match="Cannot read the settings"):
        parse(["--config", str(tmp_path / "absent.toml")])


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("temprature = 1", "line 3: temprature is not a setting; the nearest is temperature"),
        ("Port = 1", "line 3: Port is not a setting; the nearest is port"),
        ("[server]\nport = 1", "line 3: [server] starts a section"),
        ("n-gpu-layers = 99", "line 3: n-gpu-layers is another server's setting: not needed"),
        ("top-p = 95", "line 3: top-p: '95' is not a number from 0 to 1"),
        ("temperature = nan", "line 3: temperature: 'nan' is not"),
        ('switch-models = "false"', "line 3: switch-models: give true or false"),
        ("alias = 3.10", "line 3: alias: give text"),
        ("port = [1, 2]", "line 3: port: give a number"),
        ('hf-repo = "a/b"', "line 3: hf-repo repeats"),
        ("format = 2", "line 3: this clover-serve reads format 1"),
        ("host = localhost", "(at line 3, column 8)"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_line(usual, line, complaint):
    usual.write_text(f'# temprature = 0\nmodel = "demo"\n{line}\n')
    with pytest.raises(CloverError) as caught:
        parse(["serve"])
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("demo", ("demo", None, None, None)),
        ("x.gguf -c 0", ("x.gguf", None, 0, None)),
        ("hf.co/a/b:IQ4_XS --ctx-size=100K", ("hf.co/a/b:IQ4_XS", None, 102400, None)),
        ("-m x.gguf -md d.gguf -c 128k --alias mine", ("x.gguf", "d.gguf", 131072, "mine")),
        ("-hf a/b:IQ4_XS -c max -a mine", ("a/b:IQ4_XS", None, 0, "mine")),
        ("start --port 1 folder", ("folder", None, None, None)),
    ],
)
def test_the_cards_spellings_are_understood(command, expected):
    assert values(command, "model", "drafter", "context", "alias") == expected


@pytest.mark.parametrize(
    ("command", "complaints"),
    [
        (
            "-m x -ngl 99 -ctk q8_0 --jinja",
            ["-ngl: not needed", "-ctk: use --kv-bits", "--jinja: not needed"],
        ),
        ("serve", ["name a model"]),
        ("start --model=", ["name a model"]),
        ("serve a -m b", ["given twice"]),
        ("stauts", ["invalid choice"]),
        ("demo --idle-unload soon", ["not a time"]),
        ("demo --allow-origin https://*", ["not an origin"]),
    ],
)
def test_a_wrong_command_is_told_what_to_type(capsys, command, complaints):
    with pytest.raises(SystemExit, match="2"):
        parse(command.split())
    stderr = capsys.readouterr().err
    assert all(complaint in stderr for complaint in complaints)


def test_advice_names_only_flags_that_exist_and_hides_none():
    ours = {flag for action in setting_parser()._actions for flag in action.option_strings}
    named = {
        word.strip(",;") for advice in ADVICE.values() for word in advice.split() if word.startswith("-")
    }
    assert (named - ours, ours & ADVICE.keys()) == (set(), set())


def test_no_setting_takes_the_next_word_of_the_command(usual):
    usual.write_text("disk-cache = true")
    assert values("start demo", "model", "disk_cache") == ("demo", 20 * 10**9)
