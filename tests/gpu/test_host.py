import pytest

from nybble.gpu.host import host_bytes


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "4096\n"}, 4096),
        ({"memory/memory.limit_in_bytes": "8192\n"}, 8192),
        ({"memory.max": "max\n", "slice/memory.max": "512\n", "slice/unit/memory.max": "1024\n"}, 512),
        ({"memory.max": "max\n", "memory/memory.limit_in_bytes": str(2**63)}, None),
    ],
)
def test_a_containers_limit_bounds_the_hosts_memory(tmp_path, files, expected):
    machine = host_bytes(tmp_path)
    for name, text in {"../../../proc/self/cgroup": "0::/slice/unit\n", **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert host_bytes(tmp_path) == (expected or machine)
