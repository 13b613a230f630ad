"""Image and video files. An image is indexed [x, y], with y upward, and may have a last axis of channels."""

import shutil
import struct
import subprocess
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from adcc.ir.diagnostics import Diagnostic, warn, warn_once
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import caller_span, error

_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels
_PILLOW_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def _as_array(img: Any) -> np.ndarray:
    array = img.to_numpy() if hasattr(img, "to_numpy") else np.asarray(img)
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        message = f"an image cannot have the shape {array.shape} and the type {array.dtype}"
        raise error("bad-shape", message, "pass numbers by (width, height) or (width, height, channels)", ArgumentError)
    return array


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise error(
            "missing-package",
            "drawing, and reading or saving this format, need Pillow",
            "run `pip install 'adcc[images]'`",
        ) from None
    return Image


def _pixels(img: Any) -> np.ndarray:
    """Bytes by row from the top, then column, then channel. Two channels get a third, of zeros."""
    array = np.atleast_3d(_as_array(img))
    if array.shape[2] > 4:
        raise error("bad-shape", f"an image cannot have {array.shape[2]} channels", "use 1 to 4", ArgumentError)
    if array.dtype.kind == "u":
        array = array >> 8 * (array.itemsize - 1)
    else:
        array = np.nan_to_num(np.clip(array, 0, 1)) * 255.0 + 0.5
    array = np.pad(array.astype(np.uint8), ((0, 0), (0, 0), (0, int(array.shape[2] == 2))))
    return np.ascontiguousarray(array.swapaxes(0, 1)[::-1])


def _png(pixels: np.ndarray) -> bytes:
    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", width, height, 8, _PNG_COLOUR_TYPES[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def imwrite(img: Any, filename: Any) -> None:
    """Saves floats from 0 to 1, or unsigned integers over their whole range. Formats other than PNG need Pillow."""
    pixels, path = _pixels(img), Path(filename)
    try:
        if path.suffix.lower() == ".png":
            path.write_bytes(_png(pixels))
        else:
            pillow().fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(path)
    except (OSError, ValueError) as failure:
        raise error("bad-file", f"cannot write `{path}`: {failure}", "check the folder and the suffix") from None


def imread(filename: Any, channels: int = 0) -> np.ndarray:
    """Bytes, with as many channels as the file has unless `channels` says otherwise. It needs Pillow."""
    if channels and channels not in _PILLOW_MODES:
        raise error("bad-shape", f"an image cannot have {channels} channels", "use 1 to 4", ArgumentError)
    try:
        with pillow().open(filename) as image:
            own = image.mode if image.mode in _PILLOW_MODES.values() else "RGB"
            pixels = np.atleast_3d(image.convert(_PILLOW_MODES.get(channels, own)))
    except OSError as failure:
        raise error("bad-file", f"cannot read `{filename}`: {failure}", "check the path") from None
    return pixels[::-1].swapaxes(0, 1).copy()


def imresize(img: Any, w: int, h: int | None = None) -> np.ndarray:
    """Resamples to `w` by `h`, or `w` by `w`, without blending."""
    array, h = _as_array(img), w if h is None else h
    return array[np.ix_(np.arange(w) * array.shape[0] // w, np.arange(h) * array.shape[1] // h)]


def imshow(img: Any, title: str = "imshow") -> None:
    """Shows nothing: there are no windows."""
    remedy = "save it with `ti.tools.imwrite`"
    warn_once(Diagnostic("headless", "adcc has no display, so this shows nothing", caller_span(), remedy, "warning"))


class VideoManager:
    """Saves numbered frames in `output_dir/frames`, and joins them with `ffmpeg` when `make_video` is called."""

    def __init__(
        self,
        output_dir: Any,
        video_filename: str | None = None,
        width: int | None = None,
        height: int | None = None,
        post_processor: Callable[[Any], Any] | None = None,
        framerate: int = 24,
        automatic_build: bool = True,
    ) -> None:
        self._directory, self._name = Path(output_dir), video_filename or "video"
        self._post_processor, self._framerate = post_processor, framerate
        self._count = 0
        Path(self.get_frame_directory()).mkdir(parents=True, exist_ok=True)

    def get_frame_directory(self) -> str:
        return str(self._directory / "frames")

    def get_output_filename(self, suffix: str) -> str:
        return str(self._directory / (self._name + suffix))

    def _frame(self, number: int) -> Path:
        return Path(self.get_frame_directory(), f"{number:06d}.png")

    def write_frame(self, img: Any) -> None:
        array = _as_array(img)
        imwrite(self._post_processor(array) if self._post_processor else array, self._frame(self._count))
        self._count += 1

    def write_frames(self, images: Iterable[Any]) -> None:
        for img in images:
            self.write_frame(img)

    def clean_frames(self) -> None:
        """Deletes the frames that this object wrote."""
        for number in range(self._count):
            self._frame(number).unlink(missing_ok=True)
        self._count = 0

    def make_video(self, mp4: bool = True, gif: bool = True) -> None:
        ffmpeg, frames = shutil.which("ffmpeg"), self.get_frame_directory()
        if ffmpeg is None:
            message = f"no video is made, because `ffmpeg` is not installed; the frames are in `{frames}`"
            warn(Diagnostic("missing-package", message, caller_span(), "install ffmpeg", "warning"))
            return
        read = [ffmpeg, "-y", "-loglevel", "error", "-framerate", str(self._framerate), "-i", "%06d.png"]
        even = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p"]  # what players accept
        for suffix, options in [(".mp4", even)] * bool(mp4) + [(".gif", [])] * bool(gif):
            output = str(Path(self.get_output_filename(suffix)).resolve())
            command = [*read, "-frames:v", str(self._count), *options, output]
            run = subprocess.run(command, cwd=frames, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            if run.returncode:
                raise error("bad-file", f"ffmpeg failed: {run.stderr.strip()}", "write frames of one size first")
