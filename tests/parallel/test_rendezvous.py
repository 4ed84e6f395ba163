"""Two hosts as Debian sets them up: each maps its own name to 127.0.1.1. They are namespaces, with a veth pair."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest

from support import assert_same, record, wait_for

pytestmark = pytest.mark.slow

ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}
TRAIN = ["-m", "onward", "train", "experiment=tiny"]
RESTARTED = """
import os, time
from onward.parallel import ranks

restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
time.sleep(3 * int(restarts) * (os.environ["RANK"] == "0"))
print(f"met {ranks.join().gather(restarts)}", flush=True)
time.sleep(1)
os._exit(restarts == "0")
"""


class Hosts:
    """Owns the namespaces, each of which lasts as long as its processes."""

    def __init__(self, folder, cleanup):
        self._folder = folder
        self._cleanup = cleanup
        self._holders = {name: self._make(name) for name in ADDRESSES}
        self.run("alpha", f"ip link add wire type veth peer name wire netns {self._holders['beta']}")
        for name, address in ADDRESSES.items():
            self.run(name, f"ip address add {address}/24 dev wire && ip link set wire up")

    def _make(self, name):
        known = {**ADDRESSES, name: "127.0.1.1", "localhost": "127.0.0.1"}
        (self._folder / name).write_text("".join(f"{address} {host}\n" for host, address in known.items()))
        # Docker's bridge comes first among the interfaces, and leads nowhere.
        decoy = "ip link add docker0 type veth && ip address add 198.51.100.1/24 dev docker0 && ip link set docker0 up"
        setup = f"hostname {name} && mount --bind {name} /etc/hosts && ip link set lo up && {decoy}"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", f"{setup} && echo ready && exec cat"]
        holder = self._cleanup.enter_context(
            subprocess.Popen(command, cwd=self._folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        if not holder.stdout.readline():
            raise OSError("unshare failed; it needs root")
        return holder.pid

    def _enter(self, name):
        return [
            "nsenter",
            f"--target={self._holders[name]}",
            "--net",
            "--uts",
            "--mount",
            f"--wd={os.getcwd()}",
        ]

    def run(self, name, script):
        subprocess.run([*self._enter(name), "sh", "-c", script], check=True)

    def python(self, name, words, **variables):
        environment = {key: value for key, value in os.environ.items() if key != "GLOO_SOCKET_IFNAME"}
        process = subprocess.Popen(
            [*self._enter(name), sys.executable, *words],
            env={**environment, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(self._end, process)
        return process

    @staticmethod
    def _end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def ranks(self, layout, words, **variables):
        """`layout` has each rank's host, or None for a rank that is not started."""
        shared = {"WORLD_SIZE": str(len(layout)), "MASTER_ADDR": "alpha", "MASTER_PORT": "29500", **variables}
        return [
            self.python(name, words, RANK=str(rank), **shared) for rank, name in enumerate(layout) if name
        ]


@pytest.fixture
def hosts(project, tmp_path_factory):
    with ExitStack() as cleanup:
        try:
            made = Hosts(tmp_path_factory.mktemp("hosts"), cleanup)
        except (OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("ONWARD_REQUIRE_CLUSTER") == "1":
                raise
            pytest.skip(f"cannot make network namespaces: {error}")
        yield made


def outputs(processes, code):
    texts = [process.communicate(timeout=200)[0] for process in processes]
    assert {process.returncode for process in processes} == {code}, "\n".join(texts)
    return texts


def test_a_run_that_is_paused_and_then_loses_its_link_ends_with_the_same_bits(project, hosts):
    layout = ["alpha", "beta"]
    words = [*TRAIN, "run.dir=run", "hooks.trouble.at={step3:TERM,step6:wait}"]
    outputs(hosts.ranks(layout, words), 143)
    ranks = hosts.ranks(layout, [*words, "watchdog=15s"])
    wait_for((project / ".run_6_wait").exists)
    hosts.run("beta", "ip link set wire down")
    cut = time.monotonic()
    (project / "go").touch()
    for text in outputs(ranks, 1):
        assert "waits for another rank, the network" in text
    assert time.monotonic() - cut < 15 + 10 and record(project / "run")["attempts"][-1]["transient"]
    hosts.run("beta", "ip link set wire up")
    outputs(hosts.ranks(layout, words), 0)
    project.ranks(2, "unbroken")
    assert_same(project / "run", project / "unbroken")


def test_a_link_that_the_system_gives_up_before_the_watchdog_does_is_not_the_users_bug(project, hosts):
    for name in ADDRESSES:  # by default after a quarter of an hour, which is half of the watchdog's time
        hosts.run(name, "echo 3 > /proc/sys/net/ipv4/tcp_retries2")
    ranks = hosts.ranks(
        ["alpha", "beta"], [*TRAIN, "run.dir=run", "hooks.trouble.at={step6:wait}", "watchdog=40s"]
    )
    wait_for((project / ".run_6_wait").exists)
    hosts.run("beta", "ip link set wire down")
    (project / "go").touch()
    outputs(ranks, 1)
    attempt = record(project / "run")["attempts"][0]
    assert "gloo/transport" in attempt["error"] and attempt["transient"] and not attempt["bad_host"]


def test_ranks_that_torchrun_restarts_do_not_meet_the_dead_ones(project, hosts):
    (project / "meet.py").write_text(RESTARTED)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-port=29500",
        "--max-restarts=1",
    ]
    (text,) = outputs([hosts.python("alpha", [*torchrun, "meet.py"])], 0)
    assert text.count("met ['1', '1']") == 2


def test_torchrun_needs_no_interface_either(project, hosts):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=alpha", "--master-port=29500"]
    agents = [
        hosts.python(name, [*torchrun, f"--node-rank={node}", *TRAIN, "run.dir=run"])
        for node, name in enumerate(ADDRESSES)
    ]
    outputs(agents, 0)
    assert record(project / "run")["attempts"][0]["ranks"] == 2


@pytest.mark.parametrize("leader", ["alpha", ADDRESSES["alpha"]])
def test_a_second_rank_on_the_leaders_host_is_reached_too(hosts, leader):
    code = (
        "import socket; from onward.parallel import ranks; print(ranks.join().gather(socket.gethostname()))"
    )
    layout = ["alpha", "alpha", "beta"]
    for text in outputs(hosts.ranks(layout, ["-c", code], MASTER_ADDR=leader), 0):
        assert str(layout) in text


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        (["alpha", None, "beta"], "Rank 1 of 3 did not arrive"),
        ([None, "beta"], "Rank 0 did not answer at alpha"),
    ],
)
def test_a_rank_that_never_arrives_is_named(hosts, layout, named):
    for text in outputs(hosts.ranks(layout, [*TRAIN, "run.dir=run"], ONWARD_JOIN_SECONDS="10"), 1):
        assert named in text and "Traceback" not in text
