"""Makes a store that has no files, for rows that are in memory themselves."""

import io
from collections import Counter
from collections.abc import Sequence

import numpy as np
import xxhash

from padless.data.examples.encoded import RECORD
from padless.data.examples.encoder import Encoder
from padless.data.sources.rows import Input
from padless.data.store.chunks import encode_block
from padless.data.store.lengths import count_lengths
from padless.data.store.merge import APPENDED, append_chunk, digest_content, nothing_to_train
from padless.data.store.reader import BY_LENGTH, NOTES, RECORDS, STORE_VERSION, Manifest, Store


def store_in_memory(inputs: Sequence[Input], encoder: Encoder) -> Store:
    """Tokenise the inputs in this process. The store has the digest that it would have on disk."""
    files = {name: io.BytesIO() for name in APPENDED}
    counts = Counter[str]()
    for file, source in enumerate(inputs):
        for block in encoder.blocks(source):
            for encoded in encode_block(encoder, block, file, source.name):
                append_chunk(encoded, files, np.dtype(encoder.tokenizer.dtype).itemsize)
                counts.update(encoded.row_log.counts)
    contents = {name: content.getvalue() for name, content in files.items()}
    if not counts["trained"]:
        raise nothing_to_train(inputs, contents[NOTES].partition(b"\n")[0], counts)
    lengths = np.frombuffer(contents[RECORDS], RECORD)["length"]
    contents[BY_LENGTH] = np.argsort(lengths, kind="stable").astype("<i8").tobytes()
    sizes = {name: len(content) for name, content in contents.items()}
    manifest = Manifest(
        version=STORE_VERSION,
        dtype=encoder.tokenizer.dtype,
        digest=digest_content(lengths, None, sizes, lambda name: xxhash.xxh3_128_hexdigest(contents[name])),
        ledger=counts,
        histogram=count_lengths(lengths).tolist(),
        bytes=sizes,
        made_from=[source.name for source in inputs],
    )
    return Store(None, inputs, (manifest, contents))
