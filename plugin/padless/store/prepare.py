"""Finding the store for some data and settings, and making it if there is none."""

import shutil
from collections.abc import Sequence

from filelock import FileLock

from padless.examples.encoder import Encoder
from padless.sources.rows import Input
from padless.sources.token_arrays import TokenArray
from padless.store.chunks import Job, encode_all
from padless.store.merge import merge
from padless.store.reader import STORE_VERSION, Store
from padless.util.disk import digest, digest_files, explain_cache_errors, stamp, write_json
from padless.util.errors import PadlessError

# Raise this when a correction gives a row other tokens, so that stores with the wrong ones are not reused.
_RULES_VERSION = 1


class Preparation:
    """With `keeps_tokens` off, the store has lengths and provenance alone."""

    def __init__(self, inputs: Sequence[Input], encoder: Encoder, *, keeps_tokens: bool = True) -> None:
        arrays = [source for source in inputs if isinstance(source, TokenArray)]
        if 0 < len(arrays) < len(inputs):
            raise PadlessError(f"{arrays[0].name} holds tokens, and other files text. Make them two `sources`.")
        self._cache = encoder.config.cache
        self._paths = [path for source in inputs for path in source.paths]
        self._stamps = [stamp(path.stat()) for path in self._paths]
        content = digest([[source.identity, digest_files(source.paths, self._cache)] for source in inputs])
        self._outside_digest = None if keeps_tokens and not arrays else content
        key = [
            [STORE_VERSION, _RULES_VERSION, type(encoder).__name__, keeps_tokens],
            content,
            encoder.tokenizer.digest,
            encoder.chat_template_text,
            encoder.preprocessing.full_digest(),
            encoder.config.token_options(),
        ]
        self._job = Job(self._cache / "stores" / digest(key), inputs, encoder, keeps_tokens)

    def is_done(self) -> bool:
        return self._job.folder.exists()

    def open(self) -> Store:
        if not self.is_done():
            with explain_cache_errors(self._cache):
                try:
                    self._make()
                except FileNotFoundError:
                    if not self.is_done():  # Otherwise another process has finished, and cleared the workshop away.
                        raise
        return Store(self._job.folder, self._job.inputs)

    def _make(self) -> None:
        job = self._job
        job.workshop.mkdir(parents=True, exist_ok=True)
        count = encode_all(job)
        with FileLock(f"{job.folder}.lock"):
            if self.is_done():
                shutil.rmtree(job.workshop, ignore_errors=True)
                return
            for path, before in zip(self._paths, self._stamps, strict=True):
                if stamp(path.stat()) != before:
                    shutil.rmtree(job.workshop, ignore_errors=True)
                    raise PadlessError(f"{path} changed while it was being read. Run again when it is complete.")
            if not job.count_file.exists():
                write_json(job.count_file, count)
            merge(job, self._outside_digest)
