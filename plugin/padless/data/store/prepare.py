"""Finding the store for some data and settings, and making it if there is none."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from padless.data.examples.encoder import Encoder
from padless.data.sources.rows import Fields, Input
from padless.data.sources.token_arrays import TokenArray
from padless.data.store.chunks import Job, encode_all
from padless.data.store.merge import merge
from padless.data.store.reader import Store
from padless.util.disk import digest, digest_files, explain_cache_errors, remembered, stamp, write_json
from padless.util.errors import BadRow, PadlessError

_NAMING_VERSION = 1  # A store of any version is found under the same name.


class Preparation:
    """With `keeps_tokens` off, the store has lengths and provenance alone. `variant` is more of what names it."""

    def __init__(
        self, inputs: Sequence[Input], encoder: Encoder, *, keeps_tokens: bool = True, variant: Any = None
    ) -> None:
        arrays = [source for source in inputs if isinstance(source, TokenArray)]
        if 0 < len(arrays) < len(inputs):
            raise PadlessError(f"{arrays[0].name} holds tokens, and other files text. Make them two `sources`.")
        self._cache = encoder.config.cache
        stamps = [{path: stamp(path.stat()) for path in source.paths} for source in inputs]
        content = digest([[source.identity, digest_files(source.paths, self._cache)] for source in inputs])
        self._outside_digest = None if keeps_tokens and not arrays else content
        key = [
            content,
            encoder.tokenizer.digest,
            encoder.chat_template_text,
            encoder.preprocessing.full_digest(),
            encoder.config.token_options(),
            *([variant] if variant else []),
        ]
        current, first = (
            self._cache / "stores" / digest([[_NAMING_VERSION, rules, encoder.stored_name, keeps_tokens], *key])
            for rules in (encoder.rules_version, 1)
        )
        self._job = Job(current, inputs, encoder, keeps_tokens, stamps)
        if first != current and first.exists() and not current.exists() and self._is_still_right(first):
            self._job = Job(first, inputs, encoder, keeps_tokens, stamps)

    def _is_still_right(self, folder: Path) -> bool:
        """Of a store made by the first rules. The rows are read once, without tokenising, and the answer is kept."""

        def is_right(fields: Fields | BadRow) -> bool:
            try:
                return not isinstance(fields, BadRow) and self._job.encoder.is_read_as_by_first_rules(fields)
            except BadRow:
                return False

        rows = (row for source in self._job.inputs for block in source.blocks() for row in block.rows())
        verdict = folder.with_name(f"{folder.name}.rules{self._job.encoder.rules_version}")
        return remembered(verdict, lambda: all(is_right(fields) for _, fields in rows))

    @property
    def folder(self) -> Path:
        return self._job.folder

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
            job.check_unchanged(range(len(job.inputs)))
            if not job.count_file.exists():
                write_json(job.count_file, count)
            merge(job, self._outside_digest)
