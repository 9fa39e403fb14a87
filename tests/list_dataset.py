"""A dataset that is held in a list, written as a contributor would write one."""

import random

import numpy as np

from padless.data.dataset import Dataset, Fingerprint, Reading
from padless.data.examples.encoded import RECORD, Example


class ListInput:
    name = "a list"


class ListDataset(Dataset):
    """Each row is a prompt with its answers, as lists of tokens."""

    def __init__(self, rows):
        self.rows, self.inputs = rows, [ListInput()]
        self.keeps_groups_whole = any(len(answers) > 1 for _, answers in rows)

    def __len__(self):
        return len(self.rows)

    def read(self, indices):
        examples = [example_of(*self.rows[index]) for index in indices]
        records = np.zeros(len(indices), RECORD)
        records["row"] = indices + 1
        records["length"] = [len(example.tokens) for example in examples]
        records["trained"] = [example.mask.sum() for example in examples]
        return Reading(examples, records, np.ones(len(indices), np.int64))

    def locate(self, file, first_row, last_row):
        return range(len(self))[first_row - 1 : last_row]

    def fingerprint(self):
        return Fingerprint("in a list", self.rows)


def example_of(prompt, answers):
    tokens = np.concatenate([prompt, *answers])
    starts = len(prompt) + np.cumsum([len(answer) for answer in answers[:-1]], dtype=int)
    return Example(tokens, np.arange(len(tokens)) >= len(prompt), forks=tuple((int(at), len(prompt)) for at in starts))


def rows_with_answers(count, answers):
    """Rows whose first token is 10 for the first, 11 for the second, and so on."""
    draw = random.Random(0)

    def tokens(least):
        return [draw.randrange(3, 500) for _ in range(draw.randint(least, least + 9))]

    return [([10 + row, *tokens(8)], [tokens(1) for _ in range(answers)]) for row in range(count)]
