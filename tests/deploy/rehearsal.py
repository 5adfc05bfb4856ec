"""Runs the commands of deploy/ and docs/deploy.md, in namespaces: python -m tests.deploy.rehearsal"""

import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

import yaml

import plait
from tests.cluster.nemesis.network import Network, isolate, obstacle
from tests.deploy.containers import CMD, ENTRYPOINT, ENV, PATH, ROOT, USER, VOLUME, Container, volume
from tests.servers import wait_until
from tests.streams.running import append, rows_of

HOSTS = Path("/run/hosts")  # `Network` mounts a file system there, which ends with this process
COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
PODS = {
    f"{found['metadata']['name']}-{number}": found["spec"]
    for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
    for found in yaml.safe_load_all(path.read_text())
    if found["kind"] in ("StatefulSet", "Deployment")
    for number in range(found["spec"]["replicas"])
}
# It notes what is to be created, and runs in plait-0 what is to be run there.
KUBECTL = """
kubectl() {
    case "$*" in
    *" create "*) echo "$*" >>"$HOME/created" ;;
    *" exec "*) shift 6; eval "$IN_POD" '"$@"' ;;
    esac
}
"""


def compose(network, folder):
    def service(name):
        spec, mounts = COMPOSE[name], {VOLUME: (volume(folder / f"{name}-anonymous"), False)}
        for source, target, *mode in (text.split(":") for text in spec["volumes"]):
            mounts[target] = (
                ROOT / "deploy" / source if "/" in source else volume(folder / source),
                bool(mode),
            )
        command = [*spec.get("entrypoint", ENTRYPOINT), *spec.get("command", CMD)]
        environment = ENV | {key: interpolated(value) for key, value in spec["environment"].items()}
        return Container(name, network.on(name), HOSTS, list(map(interpolated, command)), environment, mounts)

    init, server, enrol, worker = map(service, ("init", "server", "enrol", "worker"))
    assert server.run() != 0, "it started with no certificate"
    for _ in range(2):  # the second start finds what the first made
        assert init.run() == 0
        server.start()
        wait_until(lambda: server.run(*COMPOSE["server"]["healthcheck"]["test"][1:]) == 0)
        assert server.run("test", "!", "-e", "/etc/plait/ca.key") == 0, "it holds the authority's key"
        assert enrol.run() == 0
        worker.start()
        with plait.connect("server:9092", login=folder / "secrets/client.toml") as log:
            await_a_total(log)
        assert worker.run("plait", "append", "orders", "/etc/hosts") != 0, "the worker may write its input"
        worker.stop()
        server.stop()


def interpolated(text):
    return re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text).replace("$$", "$")


def kubernetes(network, folder):
    page = (ROOT / "docs/deploy.md").read_text().partition("## Kubernetes")[2].partition("\n## ")[0]
    first_steps, job_steps = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    pods = {name: pod(name, network, folder) for name in PODS}
    shell = {"PATH": PATH, "HOME": str(folder), "IN_POD": shlex.join(pods["plait-0"].prefix())}

    def follow(steps):
        subprocess.run(["bash", "-ec", KUBECTL + steps], env=shell, cwd=ROOT, check=True)
        create_volumes(folder)

    def await_ready(name):
        [container] = PODS[name]["template"]["spec"]["containers"]
        for probe in {"readinessProbe", "livenessProbe"} & container.keys():
            wait_until(lambda probe=probe: answers(network.ips[name], **container[probe]["httpGet"]), 90)

    follow(first_steps)
    stateful = [name for name in PODS if "serviceName" in PODS[name]]
    for name in stateful:
        pods[name].start()
    for name in stateful:
        await_ready(name)
    follow(f"{first_steps.splitlines()[0]}\n{job_steps}")
    for name in PODS.keys() - stateful:
        pods[name].start()
    with plait.connect("servers.plait.svc:9092", login=folder / "plait-secrets/plait/client.toml") as log:
        await_a_total(log)
        written, done = [], threading.Event()

        def write():
            while not done.wait(0.01):
                written.append(log.append("rolling", str(len(written))))

        (writer := threading.Thread(target=write, daemon=True)).start()
        for name in (name for name in stateful if name.startswith("plait")):
            pods[name].stop()
            pods[name].start()
            await_ready(name)
            wait_until(lambda: all(server.state == "up" for server in log.status().servers))
        assert writer.is_alive(), "an append failed"
        done.set()
        writer.join()
        assert [record.position for record in log.read("rolling")] == written
        await_a_total(log)


def pod(name, network, folder):
    spec = PODS[name]["template"]["spec"]
    [container] = spec["containers"]
    assert spec["securityContext"]["runAsUser"] == spec["securityContext"]["fsGroup"] == USER
    environment = {each["name"]: each.get("value", name) for each in container["env"]}
    command = [*container.get("command", ENTRYPOINT), *container.get("args", ())]
    command = [re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], part) for part in command]
    shared = {}
    for each in spec["volumes"]:
        if secret := each.get("secret"):
            assert secret["defaultMode"] == 0o440
            shared[each["name"]] = f"secret-{secret['secretName']}"
        elif "configMap" in each:
            shared[each["name"]] = f"configmap-{each['configMap']['name']}"
    mounts = {
        mount["mountPath"]: (
            volume(folder / shared.get(mount["name"], f"{name}-{mount['name']}")),
            mount.get("readOnly", False),
        )
        for mount in container["volumeMounts"]
    }
    image = ENV if container["image"] == "plait" else {}
    return Container(name, network.on(name), HOSTS, command, image | environment, mounts)


def create_volumes(folder):
    """As the kubelet fills them: root's files, which the pod's group may read."""
    for kind, name, files in re.findall(
        r"create (\w+) (?:generic )?(\w+) (.*)", (folder / "created").read_text()
    ):
        for key, source in re.findall(r"--from-file=(?:([\w.]+)=)?(\S+)", files):
            target = Path(
                shutil.copyfile(ROOT / source, folder / f"{kind}-{name}" / (key or Path(source).name))
            )
            os.chown(target, 0, USER)
            target.chmod(0o440)


def answers(ip, path, port, scheme="HTTP"):
    """Like the kubelet, it checks no certificate."""
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    opener = build_opener(ProxyHandler({}), HTTPSHandler(context=context))
    with suppress(OSError), opener.open(f"{scheme.lower()}://{ip}:{port}{path}", timeout=5):
        return True
    return False


def await_a_total(log):
    """An order, and one two days later, which closes the first one's window."""
    day = 1 + 2 * len(rows_of(log, "orders"))
    append(
        log,
        "orders",
        [{"at": f"2026-03-{d:02}T12:00:00Z", "product": "tea", "cents": d} for d in (day, day + 2)],
    )
    wait_until(lambda: day in [row["cents"] for row in rows_of(log, "totals")], 90)


def host_names(network):
    for name, ip in network.ips.items():
        service = PODS.get(name, {}).get("serviceName")
        yield f"{ip} {name}.{service}.plait.svc {service}.plait.svc\n" if service else f"{ip} {name}\n"


def main():
    if "--isolated" not in sys.argv:
        if reason := obstacle() or (not shutil.which("bwrap") and "bubblewrap must be installed"):
            sys.exit(reason)
        isolate()
    network = Network([*COMPOSE, *PODS])
    HOSTS.write_text("127.0.0.1 localhost\n" + "".join(host_names(network)))
    subprocess.run(["mount", "--no-mtab", "--bind", HOSTS, "/etc/hosts"], check=True)
    for rehearse in (compose, kubernetes):
        rehearse(network, Path(tempfile.mkdtemp(dir=HOSTS.parent)))
        print(f"{rehearse.__name__}: ok", flush=True)


if __name__ == "__main__":
    main()
