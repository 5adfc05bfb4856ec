"""Takes the dashboard's pictures, with a small shop at work: `python -m tests.dashboard.screenshots DIR`."""

import argparse
import json
import math
import os
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import plait
from plait.runtime.child import Child
from tests.cluster.clusters import Cluster
from tests.dashboard.browser import chromium
from tests.dashboard.web import WITH_HTTP, http_of
from tests.servers import PLAIT, Server, plait_with_limits

JOB = Path(__file__).parents[2] / "examples/revenue.py"


def sell(log, stop):
    dice = random.Random(1)
    while not stop.wait(0.04):
        now = time.time()
        for _ in range(int(70 + 35 * math.sin(now / 5) + 15 * math.sin(now / 1.7))):
            user = f"user-{dice.randrange(200)}"
            order = {"ts": int(now * 1000), "user": user, "amount": dice.randrange(100, 9000) / 100}
            log.send("orders", json.dumps(order), key=user)
            if dice.random() < 0.4:
                log.send("payments", json.dumps({"user": user, "paid": order["amount"]}), key=user)


def consume(log, stop, topic, group, rest):
    for _ in log.subscribe_batches(topic, group=group):
        if stop.wait(rest):
            return


def export(log, stop):
    while not stop.is_set():
        with log.lock("nightly-export").hold():
            stop.wait(5)


def send_mail(log, stop):
    queue = log.queue("emails")
    while not stop.is_set():
        queue.put("receipt")
        queue.put("survey")
        with queue.take():
            stop.wait(1)


@contextmanager
def shop(address, folder):
    stop = threading.Event()
    with ThreadPoolExecutor(8) as pool, plait.connect(address) as log:
        log.create_topic("orders", 6)
        log.create_topic("payments", 3)
        log.map("stock").put_many({f"item-{n}": n for n in range(1200)})
        job = Child([*PLAIT, "run", str(JOB), "--server", address], folder / "job.log", dict(os.environ))
        readers = [("orders", "shipping", 0), ("payments", "billing", 0), ("orders", "analytics", 0.1)]
        for work, *arguments in [(sell,), (send_mail,), *[(export,)] * 3, *((consume, *r) for r in readers)]:
            pool.submit(work, log, stop, *arguments)
        try:
            yield
        finally:
            stop.set()
            with suppress(plait.Error):
                job.process.terminate()
                job.process.wait(20)
            job.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--single", action="store_true", help="one server, and not a cluster")
    parser.add_argument("--seconds", type=float, default=62, help="how long the plots fill")
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.single:
            servers = [stack.enter_context(Server(scratch, *WITH_HTTP))]
        else:
            cluster = stack.enter_context(Cluster(scratch, *WITH_HTTP))
            cluster._command = plait_with_limits()
            servers = [cluster.grow(zones=zone)[0] for zone in "abc"]
        stack.enter_context(shop(servers[0].address, scratch))
        page = stack.enter_context(chromium()).new_page(viewport={"width": 1360, "height": 800})
        page.on("pageerror", print)

        def take(name, after_seconds):
            page.wait_for_timeout(after_seconds * 1000)
            page.screenshot(path=options.folder / f"{name}.png", full_page=name != "records")

        page.goto(f"http://{http_of(servers[0])}/")
        take("dashboard", options.seconds)
        page.get_by_role("link", name="Records").click()
        page.locator(".record").nth(3).click()
        take("records", 1)
        page.get_by_role("link", name="Overview").click()
        page.emulate_media(color_scheme="dark")
        servers[-1].kill()
        take("failure", 8)
        if options.single:  # so that the shop can close
            servers[-1].start()
        page.set_viewport_size({"width": 420, "height": 800})
        take("narrow", 1)


if __name__ == "__main__":
    main()
