"""`plait lock` and `plait object`."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.cluster.clusters import run_plait
from tests.servers import PLAIT, wait_until

SLEEP = ["sh", "-c", "sleep 100 & echo $!; wait"]  # tells the id of a process that the command has started


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_a_command_gets_the_fence_and_its_status_is_passed_on(plait_log):
    code = (
        "import os, sys, plait;"
        "plait.connect(sys.argv[1]).map('m').put('k', sys.argv[2:], fence=int(os.environ['PLAIT_FENCE']));"
        "sys.exit(7)"
    )
    command = [sys.executable, "-c", code, plait_log.address, "--help", "$HOME"]
    run_plait("lock", "l", "--server", plait_log.address, "--", *command, status=7)
    assert plait_log.map("m").get("k") == ["--help", "$HOME"]
    assert plait_log.describe_object("l").holders == []


def test_a_held_lock_is_shown_and_keeps_a_command_out(plait_log):
    where = ["--server", plait_log.address]
    with plait_log.lock("l").hold() as held:
        assert "not to be had" in run_plait("lock", "l", "--timeout", "0s", *where, "--", "true", status=1)[1]
        [found] = json.loads(run_plait("object", "list", "--json", *where)[0])
        assert (found["name"], found["holders"][0]["fence"]) == ("l", held.fence)
        assert f":{os.getpid()}" in run_plait("object", "describe", "l", *where)[0]
        assert "is held" in run_plait("object", "delete", "l", *where, status=1)[1]


def test_available_objects_are_listed(plait_log):
    plait_log.available.set("tags").add("a")
    [found] = json.loads(run_plait("object", "available", "--json", "--server", plait_log.address)[0])
    assert (found["name"], found["kind"], found["entries"]) == ("tags", "set", 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_command_does_not_outlive_its_holder(plait_log, number):
    command = [*PLAIT, "lock", "l", "--server", plait_log.address, "--", *SLEEP]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as holder:
        pid = int(holder.stdout.readline())
        parents = ["ps", "-A", "-o", "ppid="]
        wait_until(
            lambda: subprocess.check_output(parents).split().count(b"%d" % holder.pid) == 2
        )  # and its guard
        holder.send_signal(number)
    wait_until(lambda: not is_running(pid))


def test_the_command_is_ended_when_the_lock_is_lost(server):
    command = [*PLAIT, "lock", "l", "--lease", "1s", "--server", server.address, "--", *SLEEP]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as holder:
        pid = int(holder.stdout.readline())
        server.kill()
        assert "was lost" in holder.communicate(timeout=60)[1]
    assert (holder.returncode, is_running(pid)) == (1, False)
