"""From an image as it was sent to what a person would see, at a size that the model takes."""

import base64
import hashlib
import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import PIL.Image
from cachetools import LRUCache
from PIL import ImageCms, ImageOps, UnidentifiedImageError

from clover_serve.chat.conversation import SentImage
from clover_serve.chat.documents import UnreadableError
from clover_serve.chat.limits import MAX_ASPECT, MAX_JPEG_PIXELS, MAX_PIXELS
from clover_serve.core import Image, ImageRules

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
KEPT_BYTES = 256 * 2**20

_NOT_INLINE = (
    "is not inline data. This server fetches no URL and opens no file; "
    "send the image in base64, as in data:image/png;base64,..."
)
_TOO_LARGE = f"has over {MAX_PIXELS // 10**6} megapixels ({MAX_JPEG_PIXELS // 10**6} for JPEG); scale it down"

# Our own limits take the place of this warning.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


def grid(height: int, width: int, rules: ImageRules) -> tuple[int, int]:
    """An image's rows and columns of tokens: the nearest to its own size that the limits allow."""
    side = rules.token_side
    rows, columns = round(height / side), round(width / side)
    if rows * columns > rules.max_tokens:
        scale = math.sqrt(height * width / (rules.max_tokens * side**2))
        rows, columns = (max(math.floor(length / scale / side), 1) for length in (height, width))
    elif rows * columns < rules.min_tokens:
        scale = math.sqrt(rules.min_tokens * side**2 / (height * width))
        rows, columns = (math.ceil(length * scale / side) for length in (height, width))
    # Under a low cap, rounding up can still leave too many.
    short = min(rows, columns, math.isqrt(rules.max_tokens))
    long = short if height == width else min(max(rows, columns), rules.max_tokens // short)
    return (short, long) if height < width else (long, short)


def count_tokens(sent: SentImage, rules: ImageRules) -> int:
    """The tokens that an image takes, from its header alone. Raises UnreadableError."""
    with _opened(sent) as image:
        return math.prod(grid(image.height, image.width, rules))


class ImageDecoder:
    """Decodes images. Agents resend theirs with every turn, so the latest are kept."""

    def __init__(self) -> None:
        self._recent: LRUCache[bytes, Image] = LRUCache(KEPT_BYTES, getsizeof=lambda image: image.nbytes)
        self._lock = threading.Lock()  # also so that one large image at a time is held at its full size

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()

    def decode(self, sent: SentImage, rules: ImageRules) -> Image:
        """Raises UnreadableError."""
        key = hashlib.sha256(f"{rules}{sent.data}".encode(errors="replace")).digest()
        with self._lock:
            if key not in self._recent:
                with _opened(sent) as image:
                    self._recent[key] = _decoded(image, rules)
            return self._recent[key]


@contextmanager
def _opened(sent: SentImage) -> Iterator[PIL.Image.Image]:
    """An image whose pixels have not been decoded yet. Whatever goes wrong with them later is a refusal too."""

    def refusal(cause: str) -> UnreadableError:
        return UnreadableError(f"it {cause.removesuffix('.')}")

    if sent.data is None:
        raise refusal(_NOT_INLINE)
    try:
        raw = base64.urlsafe_b64decode(sent.data + "==")  # takes either alphabet, line breaks and no padding
    except ValueError as error:
        raise refusal("is not valid base64; encode it again") from error
    try:
        with PIL.Image.open(io.BytesIO(raw), formats=FORMATS) as image:
            short, long = sorted(image.size)
            if short * long > (MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MAX_PIXELS):
                raise refusal(_TOO_LARGE)
            if long > MAX_ASPECT * short:
                raise refusal(f"is over {MAX_ASPECT} times as long as it is wide; crop it")
            yield image
    except UnreadableError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning) as error:
        raise refusal(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise refusal("is not a readable PNG, JPEG, WebP or GIF; save it as one of those") from error
    except Exception as error:  # Pillow's readers raise many kinds
        raise refusal("is cut short or damaged; save it again") from error


def _decoded(image: PIL.Image.Image, rules: ImageRules) -> Image:
    side, profile = rules.token_side, image.info.get("icc_profile")
    rows, columns = grid(image.height, image.width, rules)
    image.draft(None, (2 * columns * side, 2 * rows * side))  # a large JPEG is decoded at a part of its size
    image.load()
    stored = image.size
    with suppress(Exception):  # viewers show a photo whose EXIF is damaged
        ImageOps.exif_transpose(image, in_place=True)
    if image.size != stored:
        rows, columns = columns, rows
    scaled = _opaque(image).resize((columns * side, rows * side), PIL.Image.Resampling.BICUBIC)
    return Image.of(rows, columns, _in_srgb(scaled, profile).tobytes())


def _opaque(image: PIL.Image.Image) -> PIL.Image.Image:
    """As grey, RGB or CMYK in 8 bits, on white where it is transparent."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        return PIL.Image.fromarray(grey)
    if image.has_transparency_data:
        page, layer = PIL.Image.new("RGB", image.size, "white"), image.convert("RGBA")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _in_srgb(image: PIL.Image.Image, profile: bytes | None) -> PIL.Image.Image:
    """Phones and Macs save in wider gamuts. A profile that is damaged, or of another mode, is ignored."""
    if profile:
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
