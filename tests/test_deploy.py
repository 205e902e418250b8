"""The shipped configurations: the real HAProxy before two real replicas, and the launchd job."""

import os
import plistlib
import subprocess
from contextlib import ExitStack, closing, suppress

import httpx2
import pytest

from clover_serve.cli.parsing import build_parser
from tests.support.paths import CLOVER_MINI, ROOT
from tests.support.programs import program
from tests.support.serving import Endpoint, free_port, serve, wait_for

SYSTEM = {"role": "system", "content": "You keep bees. " * 10}


@pytest.fixture
def cluster():
    haproxy, address = program("haproxy"), f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(serve("--model", CLOVER_MINI / "hf", "--decode", "causal")) for _ in "ab"
        ]
        first, second = (replica.http.base_url.netloc.decode() for replica in replicas)
        env = os.environ | {"CLOVER_BIND": address, "CLOVER_FIRST": first, "CLOVER_SECOND": second}
        process = stack.enter_context(
            subprocess.Popen([haproxy, "-db", "-f", ROOT / "deploy/haproxy.cfg"], env=env)
        )
        stack.callback(process.kill)
        proxy = stack.enter_context(closing(Endpoint(f"http://{address}/v1")))

        def up():
            assert process.poll() is None
            with suppress(httpx2.TransportError):
                return proxy.http.get("/health").is_success

        wait_for(up)
        yield proxy, replicas


def turn(proxy, messages, **headers):
    """Stream a reply, and add it to the history. Returns the usage."""
    *chunks, last = proxy.client.chat.completions.create(
        model="m",
        messages=messages,
        max_tokens=3,
        stream=True,
        stream_options={"include_usage": True},
        extra_headers=headers,
    )
    assert chunks[-1].choices[0].finish_reason
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    return last.usage


def served(replicas):
    return [replica.command.stderr.count("/v1/chat/completions") for replica in replicas]


def test_follow_ups_hit_the_cache_and_new_requests_survive_a_replicas_death(cluster):
    proxy, replicas = cluster
    talks = [[SYSTEM, {"role": "user", "content": f"Tell me of hive {n}, at length."}] for n in range(12)]
    firsts = [turn(proxy, talk) for talk in talks]
    for talk, first in zip(talks, firsts, strict=True):
        assert turn(proxy, talk).prompt_tokens_details.cached_tokens >= first.prompt_tokens - 5  # its opening
    wait_for(lambda: sum(served(replicas)) == 24)
    assert min(before := served(replicas)) > 0

    for talk in talks:
        turn(proxy, talk, **{"x-session-id": "one"})
    wait_for(lambda: sum(served(replicas)) == 36)
    assert sorted(now - then for now, then in zip(served(replicas), before, strict=True)) == [0, 12]

    # Tokens pass as they come: this stream is far from its end when its first ones arrive.
    endless = {"prompt": "Bees", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with proxy.http.stream("POST", "/v1/completions", json=endless) as response:
        lines = response.iter_lines()
        next(lines)
        assert not any("/v1/completions" in replica.command.stderr for replica in replicas)
    wait_for(lambda: any("/v1/completions cancelled" in replica.command.stderr for replica in replicas))

    replicas[0].command.process.kill()
    replicas[0].command.process.wait()
    assert all(turn(proxy, talk).completion_tokens for talk in talks)


def test_the_launchd_job_is_a_property_list_whose_arguments_parse():
    job = plistlib.loads((ROOT / "deploy/clover-serve.plist").read_bytes())
    assert build_parser().parse_args(["serve", *job["ProgramArguments"][1:]]).model == "clover"
