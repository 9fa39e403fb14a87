"""Finds the store for some data and settings, and makes it if there is none."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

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
    """The store for some inputs and an encoder, which may not have been made yet.

    The store's folder is named by a hash of all that decides its tokens.

    Args:
        inputs: The files to tokenise.
        encoder: What turns their rows into sequences.
        keeps_tokens: If false, the store has only the length and the origin of each sequence.
        variant: A JSON value that is also hashed, to tell apart inputs that would otherwise look the same.
    """

    def __init__(
        self, inputs: Sequence[Input], encoder: Encoder, *, keeps_tokens: bool = True, variant: object = None
    ) -> None:
        arrays = [source for source in inputs if isinstance(source, TokenArray)]
        if 0 < len(arrays) < len(inputs):
            raise PadlessError(f"{arrays[0].name} holds tokens, and other files text. Make them two `sources`.")
        self._cache = encoder.config.cache
        stamps = [{path: stamp(path.stat()) for path in source.paths} for source in inputs]
        content = digest([[source.identity, digest_files(source.paths, self._cache)] for source in inputs])
        holds_tokens = keeps_tokens and not arrays
        self._outside_digest = None if holds_tokens else content
        key: list[object] = [
            content,
            encoder.tokenizer.digest,
            encoder.chat_template_text,
            encoder.preprocessing.full_digest(),
            encoder.config.token_options(),
        ]
        if variant:
            key.append(variant)

        def folder_for(rules_version: int) -> Path:
            kind = [_NAMING_VERSION, rules_version, encoder.stored_name, keeps_tokens]
            return self._cache / "stores" / digest([kind, *key])

        self._job = Job(folder_for(encoder.rules_version), inputs, encoder, keeps_tokens, stamps)
        if encoder.rules_version != 1 and not self.is_done():
            old_folder = folder_for(rules_version=1)
            if old_folder.exists() and self._is_still_right(old_folder):
                self._job = dataclasses.replace(self._job, folder=old_folder)

    def _is_still_right(self, old_folder: Path) -> bool:
        """Return whether the store that version 1 of the encoder's rules made is what today's rules would make.

        The rows are read once, without tokenising, and the answer is kept.
        """
        memo = old_folder.with_name(f"{old_folder.name}.rules{self._job.encoder.rules_version}")
        return remembered(memo, self._are_all_rows_read_as_before)

    def _are_all_rows_read_as_before(self) -> bool:
        for source in self._job.inputs:
            for block in source.blocks():
                if not all(self._is_read_as_before(fields) for _, fields in block.rows()):
                    return False
        return True

    def _is_read_as_before(self, fields: Fields | BadRow) -> bool:
        if isinstance(fields, BadRow):
            return False
        try:
            return self._job.encoder.is_read_as_by_first_rules(fields)
        except BadRow:
            return False

    @property
    def folder(self) -> Path:
        """The folder that the store has, or will have."""
        return self._job.folder

    def is_done(self) -> bool:
        """Return whether the store has been made."""
        return self._job.folder.exists()

    def open(self) -> Store:
        """Return the store, after making it if need be. Processes that call this together share the work."""
        if not self.is_done():
            with explain_cache_errors(self._cache):
                try:
                    self._make()
                except FileNotFoundError:
                    if not self.is_done():  # Otherwise another process has finished, and deleted the chunks.
                        raise
        return Store(self._job.folder, self._job.inputs)

    def _make(self) -> None:
        job = self._job
        job.work_folder.mkdir(parents=True, exist_ok=True)
        chunk_count = encode_all(job)
        with FileLock(f"{job.folder}.lock"):
            if self.is_done():
                shutil.rmtree(job.work_folder, ignore_errors=True)
                return
            job.check_unchanged(range(len(job.inputs)))
            if not job.count_file.exists():
                write_json(job.count_file, chunk_count)
            merge(job, self._outside_digest)
