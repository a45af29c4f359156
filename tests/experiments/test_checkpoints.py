import jax
import numpy as np
import pytest

from jaxrobust.experiments.store import checkpoints

STATE = {
    "params": {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "empty": np.zeros((0, 2))},
    "rest": (np.array(7, np.int32), None, np.array([True, False]), np.array([np.nan])),
}


@pytest.fixture(autouse=True, params=["state.msgpack", "state"])
def arrays(request, monkeypatch):
    """The name of what holds the arrays: one file for a small state, and orbax's folder for a large one."""
    if request.param == "state":
        monkeypatch.setattr(checkpoints, "_MOST_PACKED_BYTES", 0)
    return request.param


def test_a_state_comes_back_as_it_was(tmp_path):
    checkpoints.save(tmp_path, 10, STATE)
    blank = jax.tree.map(np.zeros_like, STATE)
    np.testing.assert_equal(checkpoints.restore(tmp_path, 10, blank), STATE)


def test_a_changed_bit_or_a_missing_file_is_noticed_wherever_it_is(tmp_path, arrays):
    checkpoints.save(tmp_path, 10, STATE)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert (tmp_path / "10" / arrays).exists()
    assert len(files) > (3 if arrays == "state" else 1)
    for path in files:
        sound = path.read_bytes()
        path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        with pytest.raises(checkpoints.DamagedCheckpoint):
            checkpoints.restore(tmp_path, 10, STATE)
        path.unlink()
        with pytest.raises(checkpoints.DamagedCheckpoint):
            checkpoints.restore(tmp_path, 10, STATE)
        path.write_bytes(sound)


def test_the_state_of_another_model_is_refused(tmp_path):
    checkpoints.save(tmp_path, 10, STATE)
    with pytest.raises(checkpoints.DamagedCheckpoint, match="do not fit"):
        checkpoints.restore(tmp_path, 10, STATE | {"params": {"w": np.zeros(3, np.float32)}})
