import pytest

from shard.system import processor
from shard.system.processor import cpu_quota, default_dtype, thread_count


@pytest.mark.parametrize(
    ("cpuinfo", "dtype"),
    [
        ("processor\t: 0\nflags\t\t: fpu avx2 avx512f avx512_bf16\n", "bfloat16"),
        ("flags\t\t: avx2 amx_bf16\n", "bfloat16"),
        ("Features\t: fp asimd i8mm bf16\n", "bfloat16"),
        ("model name\t: bf16\nflags\t\t: fpu avx2 avx512f f16c\n", "float32"),
        (None, "float32"),
    ],
)
def test_bfloat16_is_the_default_only_with_instructions_for_it(tmp_path, cpuinfo, dtype):
    if cpuinfo:
        (tmp_path / "cpuinfo").write_text(cpuinfo)
    assert default_dtype(tmp_path / "cpuinfo") == dtype


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("avx512_bf16", True), ("avx512_bf16 amx_bf16", False), ("bf16", False), ("", False)],
)
def test_dot_products_are_told_from_other_bfloat16_instructions(tmp_path, flags, expected):
    (tmp_path / "cpuinfo").write_text(f"flags\t: fpu {flags}\n")
    assert processor.has_only_dot_products(tmp_path / "cpuinfo") == expected


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/box", {"pod/cpu.max": "100000 100000", "pod/box/cpu.max": "400000 100000"}, 1),
        ("0::/unseen/box", {"cpu.max": "50000 100000"}, 0.5),
        (
            "3:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, files, quota):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and f"{text}\n")
    assert cpu_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.parametrize(
    ("quota", "allowed", "threads"), [(None, 64, 8), (2.5, 64, 2), (0.5, 64, 1), (16, 3, 3)]
)
def test_threads_fit_the_quota_and_the_affinity(monkeypatch, quota, allowed, threads):
    monkeypatch.setattr(processor, "cpu_quota", lambda: quota)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    assert thread_count(cores=8) == threads
