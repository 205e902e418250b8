"""A running clover-serve, as its own clients see it."""

import sys
import time
from dataclasses import dataclass

import httpx2

from clover_serve.clients.agents.base import ServerDetails
from clover_serve.util.errors import CloverError
from clover_serve.util.http import ApiClient, Json


@dataclass(frozen=True)
class ServedModel:
    """What /health says of the model."""

    model: str
    context: int
    modes: list[str]
    decode: str
    images: bool
    switch_models: bool


class Connection(ApiClient):
    """A client that knows clover-serve's /health."""

    served: ServedModel  # set by `wait_for_model`

    def __init__(self, url: str, api_key: str | None) -> None:
        super().__init__(url, api_key)
        self.root = self.url.removesuffix("/v1")
        self._api_key = api_key

    @property
    def details(self) -> ServerDetails:
        served = self.served
        return ServerDetails(
            self.root,
            self._api_key or "none",
            served.model,
            served.context,
            served.images,
            served.switch_models,
        )

    def switch_to(self, model: str) -> None:
        """Have a server that switches models load this one, so that its details can be read."""
        print(f"Switching {self.root} to {model}.", file=sys.stderr)
        with self._explained():
            body = {"model": model, "prompt": "a", "max_tokens": 1}
            self._check(self._http.post(f"{self.url}/completions", json=body))
        self.wait_until_ready()

    def listening(self) -> bool:
        with self._explained():
            try:
                self._probe()
            except httpx2.ConnectError:
                return False
        return True

    def wait_until_ready(self) -> None:
        """Also tries the key, since an agent would report a wrong one obscurely."""
        self.wait_for_model()
        self.first_model()

    def wait_for_model(self) -> None:
        with self._explained():
            if (report := self._probe())["status"] == "loading":
                print(f"Waiting for {self.root} to load its model.", file=sys.stderr)
            while report["status"] == "loading":
                time.sleep(0.5)
                report = self._probe()
            if report["status"] == "stopping":
                raise CloverError(f"The server at {self.root} is stopping; try again in a moment.")
            if report["status"] != "ok":
                raise CloverError(f"The engine at {self.root} has stopped; restart that server.")
            self.served = ServedModel(
                report["model"],
                int(report["context"]),
                report["modes"],
                report["decode"],
                bool(report.get("images")),
                bool(report.get("switch_models")),
            )

    def count_tokens(self, messages: list[Json]) -> int | None:
        """The length of a chat's prompt, or None if the server will not count it."""
        with self._explained():
            response = self._http.post(f"{self.root}/tokenize", json={"messages": messages})
            return int(response.json()["count"]) if response.is_success else None

    def _probe(self) -> Json:
        """/health, without the key: what listens there may be another program."""
        request = self._http.build_request("GET", f"{self.root}/health", timeout=30)
        request.headers.pop("authorization", None)
        response = self._http.send(request)
        try:
            report = response.json()
        except ValueError:
            report = None
        match report:
            case {"status": "loading", "version": _} | {"status": _, "version": _, "modes": _}:
                return dict(report)
            case {"error": {"code": "host_not_allowed", "message": str(message)}}:
                raise CloverError(message)
        raise CloverError(f"What answers at {self.root} is not clover-serve; pick another --port or --url.")
