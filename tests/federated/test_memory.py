import os
from types import SimpleNamespace

import pytest

from jaxrobust.federated import memory

CPU = SimpleNamespace(memory_stats=lambda: None)
PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, PHYSICAL),
        ({"own": "0::/", "memory.max": "max"}, PHYSICAL),
        ({"own": "0::/job/step", "job/memory.max": "6000", "job/step/memory.max": "max"}, 6000),
        ({"own": "0::/job", "job/memory.max": "6000", "other/memory.max": "10"}, 6000),
        ({"own": "5:cpu:/\n4:memory:/unseen", "memory/memory.limit_in_bytes": "8000"}, 8000),
        ({"own": "4:memory:/", "memory/memory.limit_in_bytes": "9223372036854771712"}, PHYSICAL),
    ],
)
def test_cpu_devices_share_the_lowest_limit_on_the_process(files, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.device_bytes([CPU, CPU]) == expected // 2


def test_an_accelerator_has_its_own_memory_however_much_is_in_use():
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 900, "bytes_in_use": 800})
    assert memory.device_bytes([card, card]) == 900
