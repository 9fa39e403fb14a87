"""The encoder for each kind of data set."""

from padless.config.dataset import DatasetConfig, FinetuningConfig, GroupsConfig, PreferenceConfig, TextConfig
from padless.data.examples.encoder import Encoder
from padless.data.examples.finetuning import FinetuningEncoder
from padless.data.examples.groups import GroupsEncoder
from padless.data.examples.preference import PreferenceEncoder
from padless.data.examples.text import TextEncoder
from padless.data.examples.tokenizer import Tokenizer


def encoder_for(config: DatasetConfig, tokenizer: Tokenizer) -> Encoder:
    """Returns the encoder for the kind of data set that these settings describe."""
    if isinstance(config, PreferenceConfig):
        return PreferenceEncoder(config, tokenizer)
    if isinstance(config, GroupsConfig):
        return GroupsEncoder(config, tokenizer)
    if isinstance(config, FinetuningConfig):
        return FinetuningEncoder(config, tokenizer)
    assert isinstance(config, TextConfig)
    return TextEncoder(config, tokenizer)
