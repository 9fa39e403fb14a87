"""What a user's type checker sees of padless."""

import pytest

from padless.config.arguments import DPOArguments, GenerationEvalArguments, LoaderArguments
from padless.config.evaluation import EvaluationKeys
from padless.config.loader import LoaderKeys
from padless.config.model import DPOKeys


@pytest.mark.parametrize(
    ("arguments", "keys", "positional"),
    [
        (LoaderArguments, LoaderKeys, {"dataset"}),
        (DPOArguments, DPOKeys, set()),
        (GenerationEvalArguments, EvaluationKeys, set()),
    ],
)
def test_keyword_arguments_are_the_keys_that_are_checked_at_run_time(arguments, keys, positional):
    assert arguments.__annotations__.keys() == keys.model_fields.keys() - positional
    assert not arguments.__required_keys__
