"""What the bodies of requests share over HTTP, beside their prompts and their sampling."""

from pydantic import Field

from clover_serve.frontend.inputs.base import BodyObject

MAX_NAME = 4096  # of a model, which every line of a stream may repeat


class ModelField(BodyObject):
    """A request that concerns a model."""

    model: str = Field(
        default="",
        max_length=MAX_NAME,
        description="A stored model's name. Any other stands for the current model, unless the server switches.",
    )


class RequestBody(ModelField):
    """A request for a reply."""

    stream: bool = Field(default=False, description="Send the reply as it grows, in server-sent events.")

    @property
    def idle_seconds(self) -> float | None:
        """How long the model should stay in memory afterwards. None: as before."""
        return None
