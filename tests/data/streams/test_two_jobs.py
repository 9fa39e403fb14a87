"""Jobs on one machine do not stand in each other's way."""

from streaming.base import dataset as streaming_dataset

from helpers import loader, one_epoch, pairs, write_mds


def test_a_name_of_shared_memory_that_another_job_has_just_taken_is_picked_again(numbers, monkeypatch):
    stock, faults = streaming_dataset.get_shm_prefix, [FileExistsError()]

    def taken_at_first(*arguments):
        if faults:
            raise faults.pop()
        return stock(*arguments)

    monkeypatch.setattr(streaming_dataset, "get_shm_prefix", taken_at_first)
    folder = write_mds("mds", pairs(8), {"prompt": "str", "response": "str"})
    assert len(one_epoch(loader(numbers, {"local": folder}))) == 8
    assert not faults
