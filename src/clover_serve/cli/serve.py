"""`clover-serve serve`: listen, load the model, and answer until told to stop."""

import argparse
import logging
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from socket import socket
from typing import TYPE_CHECKING, NoReturn

from clover_serve.cli.options import Subparsers, engine_options
from clover_serve.cli.server_flags import SAMPLING_DEFAULTS, add_serving_flags, settings_of
from clover_serve.core import SamplingParams
from clover_serve.util.errors import CloverError

if TYPE_CHECKING:
    from clover_serve.frontend.loading import ModelLoader

log = logging.getLogger(__name__)

IDLE_SECONDS = 600  # for a server that `start` runs
STOP_SECONDS = 50  # after a signal, the process ends by then, whatever it is doing


def add_parser(subparsers: Subparsers) -> None:
    summary = "serve a model over HTTP (the default verb)"
    parser = subparsers.add_parser("serve", help=summary, description=summary)
    parser.add_argument(
        "--daemon",
        action="store_true",
        help="behave as under `start`, for launchd or systemd: write the log for `logs`, and unload when idle",
    )
    parser.add_argument("--shared", action="store_true", help=argparse.SUPPRESS)  # by `chat` and `launch`
    add_serving_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    # An ordinary exit would wait for the threads that download and load. Downloads resume next time.
    _on_stop(partial(_quit, "Stopped before the model was ready."))
    from clover_serve.api.address import listen

    allow_remote = bool(args.api_key) or args.allow_unauthenticated
    # The port comes first: a taken one should not cost a download, and /health answers during the load.
    with _logging(args.daemon) as announce, listen(args.host, args.port, allow_remote=allow_remote) as port:
        _publish(args, port)
        _serve(args, port, announce)


def _serve(args: argparse.Namespace, port: socket, announce: Callable[[str, str], None]) -> None:
    from clover_serve.api.address import own_names
    from clover_serve.api.app import create_app
    from clover_serve.api.server import HttpServer
    from clover_serve.frontend.embedding import Embedder
    from clover_serve.frontend.manager import ModelManager

    idle_seconds = args.idle_unload or (IDLE_SECONDS if args.daemon and not args.shared else math.inf)
    manager = ModelManager(idle_seconds=idle_seconds, switch_models=args.switch_models or bool(args.offer))
    hosts = [*own_names(args.host, port), *args.allow_host]
    app = create_app(
        manager, api_key=args.api_key, hosts=hosts, origins=args.allow_origin, decode=args.decode
    )
    with HttpServer(app, port) as server, closing(manager), suppress(KeyboardInterrupt):
        if args.embedding_model:  # first, as it fails sooner
            manager.embedder = Embedder(args.embedding_model)
            manager.embedder.start()
        loader = model_loader(args)
        loaded = loader.load(loader.first.name)
        manager.open(loaded, loader)
        _on_stop(_stop_gently)
        announce(loaded.name, server.url)
        del loaded  # a swap must be able to free it
        server.wait()
    if manager.state == "loading":
        _quit("Stopped during a load.")
    _on_stop(signal.SIG_IGN)
    log.info("Stopped.")


def model_loader(args: argparse.Namespace) -> "ModelLoader":
    """It downloads the model that the flags name, if need be."""
    from clover_serve.chat.template import check_variables
    from clover_serve.frontend.defaults import RequestDefaults
    from clover_serve.frontend.loading import ModelLoader
    from clover_serve.store.resolve import default_model, resolve
    from clover_serve.store.stored import StoredModel

    defaults = RequestDefaults(
        SamplingParams(**{name: getattr(args, name) for name in SAMPLING_DEFAULTS}),
        args.reasoning_effort,
        args.thinking_budget,
        args.chat_template_kwargs or {},
    )
    check_variables(defaults.chat_template_kwargs)
    offered = [StoredModel(path.name.removesuffix(".gguf"), path) for path in args.offer]
    wired = not args.no_wired_memory
    model = args.model or default_model(args.memory_limit, wired)  # only a shared server may name none
    found = resolve(model, args.drafter, wired)
    first = StoredModel(args.alias or found.name, found.model, other_name=model)
    return ModelLoader(
        first, engine_options(args, found.model, found.drafter, found.drafter_by_shape), defaults, offered
    )


def _publish(args: argparse.Namespace, port: socket) -> None:
    """Let `status`, `stop`, `chat` and `launch` find this server."""
    from clover_serve.api.address import base_url
    from clover_serve.cli.daemon.process import HomeError, stop_when_unused
    from clover_serve.cli.daemon.records import ServerRecord, running_servers

    url = base_url(port).removesuffix("/v1")
    record = ServerRecord(
        os.getpid(),
        url,
        "shared" if args.shared else "background" if args.daemon else "foreground",
        settings_of(args),
    )
    try:
        record.publish()
    except OSError as error:
        if args.daemon:
            raise HomeError(error) from error
    with suppress(CloverError):
        running_servers()  # which clears the records of those that have ended
    if args.shared:
        stop_when_unused(record)


@contextmanager
def _logging(daemon: bool) -> Iterator[Callable[[str, str], None]]:
    """Gives the function that says that a model is ready. A daemon then leaves the terminal that started it."""
    if not daemon:
        yield lambda name, url: print(f"Serving {name} at {url}/v1\nChat with it at {url}/", flush=True)
        return
    from clover_serve.cli.daemon.logfile import LogFile
    from clover_serve.cli.daemon.process import HomeError

    def announce(name: str, url: str) -> None:
        file.detach()
        log.info("Serving %s at %s/v1", name, url)

    try:
        logging.getLogger().addHandler(file := LogFile())
    except OSError as error:
        raise HomeError(error) from error
    try:
        yield announce
    except Exception as error:
        # To the file alone: a terminal is told on the way out.
        logging.getLogger().error("error: %s", error, exc_info=not isinstance(error, CloverError))
        raise


def _on_stop(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _stop_gently(*_: object) -> None:
    """The engine now writes out its disk cache. A second Ctrl-C cuts that short, which damages nothing."""
    deadline = threading.Timer(
        STOP_SECONDS, _quit, [f"Stopped after waiting {STOP_SECONDS} s for the engine."]
    )
    deadline.daemon = True
    deadline.start()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, partial(_quit, "Stopped at once."))
    raise KeyboardInterrupt


def _quit(message: str, *_: object) -> NoReturn:
    """Exit without unwinding. An interpreter that closes while MLX works on another thread aborts."""
    with suppress(OSError):
        os.write(2, f"{message}\n".encode())  # `print` may be what the signal interrupted
    os._exit(0)
