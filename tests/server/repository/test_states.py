"""The states of a version."""

import pytest

from opweave_server.repository.states import VersionState

UNAVAILABLE = {"state": "UNAVAILABLE"}


def test_a_failed_reload_leaves_the_old_copy_serving():
    state, old = VersionState(), object()
    state.begin_load()
    assert state.index_fields() == {"state": "LOADING"}
    state.serve(old)
    state.begin_load()
    assert state.serving is old and state.index_fields() == {"state": "READY"}
    state.fail("cut short")
    assert state.serving is old and state.index_fields() == {"state": "READY", "reason": "cut short"}
    state.begin_unload()
    assert state.serving is None and state.index_fields() == {"state": "UNLOADING"}
    state.end_unload()
    assert state.index_fields() == UNAVAILABLE | {"reason": "unloaded"}


def test_a_failed_load_can_only_be_followed_by_another_load():
    state = VersionState()
    state.begin_load()
    state.fail("cut short")
    assert state.index_fields() == UNAVAILABLE | {"reason": "cut short"}
    with pytest.raises(RuntimeError, match="from FAILED to READY"):
        state.serve(object())
    state.begin_load()
    assert not state.failure
