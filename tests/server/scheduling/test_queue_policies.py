"""Priorities, timeouts, delays, instance counts and ordering, with a gate holding the worker."""

import select

import pytest

from tests.support.server import PLUGIN, Gate, Server, ask, data, read_reply, row, send, wait_for, write_files

A_MINUTE = 60_000_000
ONE_AT_A_TIME = "max_batch_size: 1 instance_group { count: 1 }"
CONFIGS = {
    "plain": ONE_AT_A_TIME,
    "ranked": f"""{ONE_AT_A_TIME} dynamic_batching {{
        priority_levels: 3 default_priority_level: 2
        priority_queue_policy {{ key: 3 value {{ max_queue_size: 1 }} }}
    }}""",
    "strict": f"{ONE_AT_A_TIME} dynamic_batching {{ default_queue_policy {{ max_queue_size: 1 }} }}",
    "hasty": f"{ONE_AT_A_TIME} dynamic_batching {{ default_queue_policy {{ default_timeout_microseconds: 50000 }} }}",
    "lenient": f"""{ONE_AT_A_TIME} dynamic_batching {{
        default_queue_policy {{ timeout_action: DELAY allow_timeout_override: true }}
    }}""",
    "patient": f"""max_batch_size: 8
        dynamic_batching {{ preferred_batch_size: [3] max_queue_delay_microseconds: {A_MINUTE} }}""",
    "brief": "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 30000 }",
    "ordered": "max_batch_size: 8 instance_group { count: 2 } dynamic_batching { preserve_ordering: true }",
}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    files = {f"{name}/config.pbtxt": config for name, config in CONFIGS.items()}
    files |= {f"{name}/1/model.onnxtxt": f"g (float[n, 1] x) => (y) {{ y = {gate.node}(x) }}" for name in CONFIGS}
    # Here only a request whose first value is 0 meets the gate.
    files["ordered/1/model.onnxtxt"] = f"""g (float[n, 1] x) => (float[n, 1] y) <int64[1] zero = {{0}}> {{
        flags = Cast <to = 9> (x)  passes = Gather(flags, zero)
        y = If(passes) <then_branch = t () => (x) {{}}, else_branch = e () => (r) {{ r = {gate.node}(x) }}>
    }}"""
    with Server(write_files(tmp_path_factory.mktemp("models"), files), *PLUGIN, "--threads", "2") as server:
        yield server, gate


class Held:
    """A model whose worker is at the gate."""

    def __init__(self, server, gate, model):
        self.server, self.gate, self.model = server, gate, model
        gate.close()
        self.waiting = [send(server, model, row(0))]
        gate.wait_until_entered()

    def queue(self, value, **parameters):
        self.waiting.append(send(self.server, self.model, row(value), parameters=parameters))
        wait_for(lambda: self.server.metric("opweave_queue_depth", model=self.model) == len(self.waiting) - 1)

    def release(self):
        """The order in which the queued requests ran."""
        self.gate.open()
        assert all(read_reply(connection).status == 200 for connection in self.waiting)
        return [value for batch in self.gate.batches[1:] for value in batch]


def test_priorities(setup):
    held = Held(*setup, "ranked")
    for value, priority in (1, 3), (2, 0), (3, 1), (4, 99), (5, 1):
        held.queue(value, priority=priority)
    assert ask(held.server, "ranked", row(6), priority=3).status == 503
    assert "not a whole number" in ask(held.server, "ranked", row(6), priority="high").json["error"]
    assert held.release() == [3, 5, 2, 4, 1]


def test_queue_size_and_a_timeout_that_may_not_be_overridden(setup):
    held = Held(*setup, "strict")
    held.queue(1, timeout=1)
    assert "Exceeds maximum queue size" in ask(held.server, "strict", row(2)).json["error"]
    assert held.release() == [1]
    assert held.server.metric("nv_inference_request_failure_total", model="strict", reason="REJECTED") == 1


@pytest.mark.parametrize(("model", "parameters"), [("hasty", {}), ("plain", {"timeout": 50_000})])
def test_a_timeout_fires_behind_a_long_batch(setup, model, parameters):
    held = Held(*setup, model)
    reply = ask(held.server, model, row(1), **parameters)
    assert (reply.status, reply.json["error"]) == (503, "Request timeout expired")
    assert held.release() == []


def test_a_late_request_may_go_behind_the_others(setup):
    held = Held(*setup, "lenient")
    held.queue(1, timeout=1)
    held.queue(2)
    assert held.release() == [2, 1]


def test_a_delay_waits_for_a_preferred_size(setup):
    server, gate = setup
    gate.close()
    gate.open()
    waiting = []
    for value in 1, 2:
        waiting.append(send(server, "patient", row(value)))
        wait_for(lambda: server.metric("opweave_queue_depth", model="patient") == len(waiting))
    assert data(ask(server, "patient", row(3))) == [3]
    assert [data(read_reply(connection)) for connection in waiting] == [[1], [2]] and gate.batches == [[1, 2, 3]]


def test_a_delay_ends(setup):
    server = setup[0]
    assert data(ask(server, "brief", row(1))) == [1]
    assert server.statistics("brief")["inference_stats"]["queue"]["ns"] >= 30e6


def test_preserve_ordering_holds_back_a_reply_that_overtook(setup):
    held = Held(*setup, "ordered")
    overtaker = send(held.server, "ordered", row(1))
    wait_for(lambda: held.server.statistics("ordered")["execution_count"] == 1)
    assert not select.select([overtaker.sock], [], [], 0)[0]
    held.release()
    assert data(read_reply(overtaker)) == [1]
