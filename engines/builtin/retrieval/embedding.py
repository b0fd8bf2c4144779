"""From texts to vectors: by the caller's function, or by a small ONNX model in this process."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.errors import ConfigError
from transcript import InvalidInput

_FILES = ("tokenizer.json", "onnx/model.onnx")
_LONGEST = 256  # of the model's tokens
_BATCH = 16


class Embedder:
    """`source` is a function from a list of texts to their vectors, a hub's name, or a folder."""

    def __init__(self, source: Callable[[list[str]], Any] | str | os.PathLike[str]) -> None:
        if callable(source):
            self.name: str = getattr(source, "__qualname__", type(source).__qualname__)
            self._function = source
        else:
            self.name, self._function = os.fspath(source), LocalModel(source)

    async def __call__(self, texts: list[str]) -> NDArray[np.int8]:
        """A row for each text. Only its direction counts, so a byte for each number is enough."""
        answer = await asyncio.to_thread(self._function, texts)
        if inspect.isawaitable(answer):
            answer = await answer
        rows = np.asarray(answer, dtype=np.float32)
        if rows.ndim != 2 or len(rows) != len(texts) or not rows.size:
            raise InvalidInput(
                f"embed answered {len(texts)} texts with an array of shape {rows.shape}. "
                "Return one vector for each text."
            )
        if not np.isfinite(rows).all():
            raise InvalidInput("embed answered with NaN or infinity. Return finite numbers.")
        largest = np.abs(rows).max(axis=1, keepdims=True)
        scaled: NDArray[np.float32] = np.rint(rows / np.where(largest, largest, 1) * 127)
        return scaled.astype(np.int8)


class LocalModel:
    """A sentence encoder with mean pooling. It is fetched and loaded on its first call."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._hub, self._runtime, self._tokenizers = map(
            import_module, ("huggingface_hub", "onnxruntime", "tokenizers")
        )
        self._source, self._folder = source, None
        if not isinstance(source, str) or source.startswith(("/", ".", "~")):
            self._folder = Path(source).expanduser().absolute()
            if missing := [name for name in _FILES if not (self._folder / name).is_file()]:
                raise ConfigError(f"{self._folder} has no {missing[0]}. Name a model's folder.")
        self._lock = threading.Lock()
        self._loaded: tuple[Any, Any] | None = None

    def __call__(self, texts: list[str]) -> NDArray[np.float32]:
        with self._lock:
            tokenizer, session = self._loaded = self._loaded or self._load()
        order = np.argsort([len(text) for text in texts])  # so that a batch has little padding
        sums = []
        for start in range(0, len(texts), _BATCH):
            batch = tokenizer.encode_batch([texts[at] for at in order[start : start + _BATCH]])
            inputs = {
                "input_ids": np.array([each.ids for each in batch], np.int64),
                "attention_mask": np.array([each.attention_mask for each in batch], np.int64),
                "token_type_ids": np.array([each.type_ids for each in batch], np.int64),
            }
            states = session.run(None, {i.name: inputs[i.name] for i in session.get_inputs()})[0]
            sums.append((states * inputs["attention_mask"][:, :, None]).sum(axis=1))
        return np.concatenate(sums, dtype=np.float32)[np.argsort(order)]

    def _load(self) -> tuple[Any, Any]:
        vocabulary, weights = (
            str(self._folder / name)
            if self._folder
            else self._hub.hf_hub_download(self._source, name)
            for name in _FILES
        )
        tokenizer = self._tokenizers.Tokenizer.from_file(vocabulary)
        tokenizer.padding = self._tokenizers.Padding()
        tokenizer.truncation = self._tokenizers.Truncation(max_length=_LONGEST)
        options = self._runtime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = self._runtime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        return tokenizer.compile(), session
