"""A model of sentence-transformers. Only JSON and safetensors are read, so no code of it runs."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from unskew.downloads import downloaded, harmless
from unskew.errors import InputError
from unskew.metrics import Array
from unskew.progress import advance

WEIGHTS, TOKENIZER, POOLING = "model.safetensors", "tokenizer.json", "1_Pooling/config.json"
FILES = [WEIGHTS, TOKENIZER, POOLING, "config.json", "sentence_bert_config.json", "modules.json"]
TOKENS_AT_A_TIME, TEXTS_AT_A_TIME = 2048, 2048


class SentenceEncoder:
    def __init__(self, folder: Path) -> None:
        import transformers
        from tokenizers import Tokenizer

        pooling, config, limits, modules = (
            json.loads((folder / f).read_bytes()) for f in FILES[2:]
        )
        ways = {key for key, is_on in pooling.items() if key.startswith("pooling_mode") and is_on}
        self.takes_first = ways == {"pooling_mode_cls_token"}
        has_more = any(each["type"].endswith("Dense") for each in modules)
        if has_more or not (self.takes_first or ways == {"pooling_mode_mean_tokens"}):
            raise ValueError("it must end in the mean of its tokens, or in the first")
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(limits["max_seq_length"])
        library: Any = transformers
        settings = library.AutoConfig.for_model(config.pop("model_type"), **harmless(config))
        library.logging.disable_progress_bar()
        with torch.random.fork_rng([]):
            self.network, loading = library.MODEL_MAPPING[type(settings)].from_pretrained(
                None,
                config=settings,
                state_dict=load_file(folder / WEIGHTS),
                output_loading_info=True,
                dtype=torch.float32,
            )
        for name in (name for name in loading["missing_keys"] if not name.startswith("pooler.")):
            raise ValueError(f"its weights lack {name}")
        identity = hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()[:8]
        self.features = tuple(f"text {identity}[{k}]" for k in range(settings.hidden_size))
        """Their names, by which sites and later files are held to the same weights."""

    def embed(self, texts: Sequence[str]) -> Array:
        """Vectors of length 1. A long text is the mean of its windows, so nothing is cut off."""
        vectors = np.zeros((len(texts), len(self.features)), np.float32)
        for start in range(0, len(texts), TEXTS_AT_A_TIME):
            encoded = self.tokenizer.encode_batch(texts[start : start + TEXTS_AT_A_TIME])
            by_length: dict[int, list[tuple[int, list[int]]]] = {}  # which spares all padding
            for row, first in enumerate(encoded, start):
                for window in (first, *first.overflowing):
                    by_length.setdefault(len(window), []).append((row, window.ids))
            for length, windows in by_length.items():
                count = max(1, TOKENS_AT_A_TIME // length)
                for place in range(0, len(windows), count):
                    rows, tokens = zip(*windows[place : place + count], strict=True)
                    np.add.at(vectors, [*rows], length * self._pooled(tokens))
            advance("texts", start + len(encoded), len(texts))
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))

    @torch.no_grad()
    def _pooled(self, tokens: Sequence[list[int]]) -> Array:
        states = self.network(input_ids=torch.tensor(tokens)).last_hidden_state
        return np.asarray((states[:, 0] if self.takes_first else states.mean(1)).numpy())


@cache
def sentence_encoder(name: str) -> SentenceEncoder:
    """From a folder, or from the hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        advice = f"Without a network, run `hf download {name}` elsewhere, and copy its cache here."
        folder = downloaded(name, FILES, advice)
    try:
        return SentenceEncoder(folder)
    except Exception as error:  # the libraries raise almost anything
        raise InputError(
            f"{name} is no model of sentence-transformers that unskew can use ({error}). It needs "
            f"{', '.join(FILES)}."
        ) from None
