"""Which device is chosen, and with how many threads."""

import os
from types import SimpleNamespace

import pytest

import symopt as so
from symopt.runtime import process
from symopt.runtime.backends.opencl import device as devices
from symopt.runtime.backends.opencl import driver
from symopt.runtime.backends.opencl.probe import Verdict
from tests.steps import outcome

CPU, GPU = 2, 4  # OpenCL's device types


def name_of(device=None, **options):
    return so.Runtime(so.Graph(), device, **options).device.name


def test_the_default_is_a_real_device(monkeypatch):
    monkeypatch.delenv("SYMOPT_DEVICE", raising=False)
    assert name_of() in map(devices.describe, devices.candidates())
    assert outcome() == "-1.0"


def test_the_argument_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv("SYMOPT_DEVICE", " NumPy ")
    assert name_of() == "NumPy evaluator"
    assert name_of("CPU") != "NumPy evaluator"


def test_part_of_a_name_chooses_and_a_wrong_one_gets_the_choices(monkeypatch):
    name = name_of("cpu")
    assert name_of(name[2:].upper()) == name
    monkeypatch.setenv("SYMOPT_DEVICE", "cppu")
    with pytest.raises(so.DeviceError, match=r"no device 'cppu'.*Did you mean 'cpu'"):
        name_of()


@pytest.mark.parametrize("device", [0, object()])
def test_a_device_is_a_name_or_a_queue(device):
    with pytest.raises(so.DeviceError, match="a name or a pyopencl queue"):
        name_of(device)


@pytest.mark.parametrize("target", [None, "gpu"])
def test_the_callers_queue_is_used(target):
    context = so.Runtime(so.Graph(), "cpu").queue.context
    import pyopencl as cl

    queue = cl.CommandQueue(context)
    assert so.Runtime(so.Graph(), queue, target=target).queue is queue
    assert outcome(device=queue, target=target) == "-1.0"
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    assert "in-order queue" in outcome(device=cl.CommandQueue(context, properties=unordered))


@pytest.fixture
def install(monkeypatch):
    """Makes up devices, from (name, type, platform version, unified memory, fault)."""

    def install(*rows):
        found = [
            SimpleNamespace(
                name=name,
                type=kind,
                platform=SimpleNamespace(name="Vendor", version=version),
                host_unified_memory=unified,
                global_mem_size=1 << (36 if unified else 32),
                fault=fault,
            )
            for name, kind, version, unified, fault in rows
        ]
        monkeypatch.setattr(driver, "platforms", lambda: {k: [d] for k, d in enumerate(found)})
        monkeypatch.setattr(devices, "_verdict", lambda device: Verdict(device.fault))

    return install


def test_discrete_gpus_come_first_and_an_old_pocl_last(install):
    install(
        ("old", CPU, "OpenCL 3.0 PoCL 3.0", True, None),
        ("integrated", GPU, "OpenCL 3.0", True, None),
        ("new", CPU, "OpenCL 3.0 PoCL 7.1", True, None),
        ("discrete", GPU, "OpenCL 3.0", False, None),
    )
    assert [each.name for each in devices.candidates()] == ["discrete", "integrated", "new", "old"]


def test_a_broken_device_is_passed_over_unless_it_was_asked_for(install):
    install(("card", GPU, "", False, "it is on fire"), ("chip", CPU, "", True, None))
    assert devices._choose("", False).name == "chip"
    with pytest.raises(so.DeviceError, match=r"card \(Vendor\): it is on fire"):
        name_of("gpu")


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_threads_are_a_whole_number(threads):
    with pytest.raises(so.DeviceError, match="threads must be a whole number"):
        name_of("cpu", threads=threads)


def test_threads_follow_the_argument_up_to_the_device():
    one, many = (so.Runtime(so.Graph(), "cpu", threads=threads) for threads in (1, 10**6))
    assert one.device.threads == 1
    assert many.device.threads == many.queue.device.max_compute_units


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity masks here")
def test_threads_follow_the_affinity_mask(python):
    script = """
        import os, symopt as so
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(so.Runtime(so.Graph(), "cpu").device.threads)
    """
    assert python(script) == "1\n"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/a/b:c", {"a/b:c/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [0.5]),
        ("0::/the/hosts/path", {"cpu.max": "200000 100000"}, [2]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/x\n0::/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"},
            [3],
        ),
    ],
)
def test_cgroup_quotas_of_both_versions(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(process.cgroup_quotas(tmp_path / "membership", tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "cores"), [([], 8), ([2.5, 6], 3), ([0.1], 1), ([64], 8)])
def test_the_least_quota_caps_the_cores(monkeypatch, quotas, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(process.ctypes, "CDLL", lambda _: None)  # no OpenMP is loaded
    monkeypatch.setattr(process, "cgroup_quotas", lambda: quotas)
    assert process.available_cores() == cores
