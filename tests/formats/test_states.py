"""The loader's states of e860d4b resume in their order, and that order is what e860d4b gave, from the first step."""

import pytest
from pins import Job, copy_inputs, parsed, read_pin

from helpers import closing_streams

pytestmark = pytest.mark.quick

RUNS = read_pin("e860d4b/states.json")


@pytest.fixture(params=RUNS)
def run(request):
    copy_inputs()
    with closing_streams():
        yield RUNS[request.param]


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_state_resumes_in_its_order(run, ranks):
    last = run["launches"][-1]
    settings = {**last["settings"], "dataset": {**last["settings"]["dataset"], "on_change": "error"}}
    job = Job(run["kind"], settings, ranks, last["state"])
    assert job.to_end_of_next_epoch() == run["following"][str(ranks)]


def test_a_run_in_that_version_of_the_order_has_the_same_steps_on_each_rank_and_the_same_state(run, monkeypatch):
    for module in ("order.planner", "order.store_planner"):
        monkeypatch.setattr(f"padless.{module}.ORDER_VERSION", 2)
    state = None
    for launch in run["launches"]:
        job = Job(run["kind"], launch["settings"], 3, state)
        assert job.take(len(launch["steps"])) == launch["steps"]
        state = job.state()
        assert parsed(state) == parsed(launch["state"])
