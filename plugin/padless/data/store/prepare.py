"""Finds the store for some data and settings, and makes it if there is none."""

import contextlib
import dataclasses
import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from padless.data.examples.encoded import RowLog
from padless.data.examples.encoder import Encoder
from padless.data.examples.files_read import changed_files
from padless.data.sources.readers import readers_of_inputs
from padless.data.sources.rows import Input
from padless.data.sources.token_arrays import TokenArray
from padless.data.store.chunks import Job, encode_all
from padless.data.store.merge import merge
from padless.data.store.reader import Store
from padless.util.corrections import recording_corrections
from padless.util.disk import digest, digest_files, explain_cache_errors, remembered, stamp, write_json
from padless.util.errors import BadRow, PadlessError
from padless.util.permissions import Readers, make_folder, readable_or_own, restrict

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
        options = encoder.config.token_options()
        key: list[object] = [
            content,
            encoder.tokenizer.digest,
            encoder.chat_template_text,
            encoder.preprocessing.full_digest(),
            options,
        ]
        if variant:
            key.append(variant)
        # These are no part of `content`, so that a checkpoint resumes wherever they leave the documents as they were.
        document_lists = [array.document_list for array in arrays]
        if any(document_lists):
            key.append([path and digest_files([path], self._cache) for path in document_lists])

        def folder_for(rules_version: int) -> Path:
            kind = [_NAMING_VERSION, rules_version, encoder.stored_name, keeps_tokens]
            if rules_version < 3 and options.get("holdout_by") == "all":  # That was their only way.
                earlier_options = {name: value for name, value in options.items() if name != "holdout_by"}
                return self._cache / "stores" / digest([kind, *key[:4], earlier_options, *key[5:]])
            return self._cache / "stores" / digest([kind, *key])

        self._job = Job(_usable(folder_for(encoder.rules_version)), inputs, encoder, keeps_tokens, stamps)
        if not self.is_done() and not encoder.preprocessing.is_code:  # Nothing says which files it had opened.
            for version in range(encoder.rules_version - 1, 0, -1):
                if os.access(folder_for(version), os.R_OK) and self._is_still_right(folder_for(version), version):
                    self._job = dataclasses.replace(self._job, folder=folder_for(version))
                    break
        while self.is_done() and encoder.preprocessing.is_code:
            changed = changed_files(Store(self.folder, inputs).counts)
            if not changed:
                break
            self._job = dataclasses.replace(
                self._job, folder=_usable(self.folder.with_name(digest([self.folder.name, changed])))
            )

    def _is_still_right(self, old_folder: Path, rules_version: int) -> bool:
        """Return whether a store that earlier rules made is what today's rules would make.

        The rows are read once, without tokenising, and the answer is kept.
        """
        memo = old_folder.with_name(f"{old_folder.name}.rules{self._job.encoder.rules_version}")
        return remembered(memo, lambda: self._are_rows_read_as_before(rules_version))

    def _are_rows_read_as_before(self, rules_version: int) -> bool:
        encoder = self._job.encoder
        with recording_corrections() as corrections, contextlib.suppress(BadRow):
            blocks = (block for source in self._job.inputs for block in encoder.blocks(source))
            for _, fields in itertools.chain.from_iterable(block.rows() for block in blocks):
                if isinstance(fields, BadRow):
                    return False
                selected = encoder.selected(fields, RowLog())
                if (selected is not None and not encoder.is_read_as_before(selected, rules_version)) or corrections:
                    return False
            return not corrections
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
        has_token = any(self._job.encoder.config.location.hf_kwargs.get(key) for key in ("token", "use_auth_token"))
        readers = readers_of_inputs(self._job.inputs, self._cache, has_token=has_token)
        if not self.is_done():
            with explain_cache_errors(self._cache):
                try:
                    self._make(readers)
                except FileNotFoundError:
                    if not self.is_done():  # Otherwise another process has finished, and deleted the chunks.
                        raise
        restrict(self._job.folder, readers)  # Its source may have been closed since it was made.
        return Store(self._job.folder, self._job.inputs)

    def _make(self, readers: Readers) -> None:
        job = self._job
        make_folder(job.work_folder, readers)
        chunk_count = encode_all(job)
        with FileLock(f"{job.folder}.lock"):
            if self.is_done():
                shutil.rmtree(job.work_folder, ignore_errors=True)
                return
            job.check_unchanged(range(len(job.inputs)))
            if not job.count_file.exists():
                write_json(job.count_file, chunk_count)
            merge(job, self._outside_digest, readers)


def _usable(folder: Path) -> Path:
    """Return a store's folder, or this user's own if another user keeps that store, or its chunks, private."""
    return readable_or_own(folder, folder.with_name(f"{folder.name}.unfinished"))
