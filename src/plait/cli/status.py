"""`plait status`."""

import plait
from plait.cli.options import Json, Server, connect
from plait.cli.output import print_fields, print_json
from plait.cli.server import print_servers
from plait.cli.units import show_duration, show_size
from plait.wire.messages import Problem

SHOWN_TOPICS = 5


def status(*, server: Server = None, json: Json = False) -> int:
    try:
        with connect(server) as log:
            report = log.status()
    except plait.Unavailable as error:
        if json:
            print_json({"writable": False, "problems": [Problem(error.layer, str(error))]})
        raise
    if json:
        print_json(report)
    else:
        _print(report)
    return 0 if report.writable else 1


def _print(report: plait.Status) -> None:
    verdict: dict[str, object] = {"appends": "accepted" if report.writable else "NOT ACCEPTED"}
    if all(server.lag_cuts is None for server in report.servers):  # it has yet to join, and knows no more
        print_fields(verdict)
    else:
        cold = sum(server.cold_bytes or 0 for server in report.servers)
        print_fields(
            {
                **verdict,
                "sequencer": _sequencer(report),
                "copies": report.replicas,
                "open shards": report.open_shards,
                "topics": report.topics,
                "partitions": report.partitions,
                "tail": f"position {report.tail}, cut {report.cut}",
                "unordered records": report.unordered_records,
                **({"in the bucket": show_size(cold)} if cold else {}),
            }
        )
        print()
        print_servers(report.servers)
    if holds := [hold for hold in report.holds if hold.against_policy]:
        print()
    for hold in holds:
        print(f"hold: {hold.name} keeps topic {hold.topic} from position {hold.position}, despite retention")
    if report.long_transactions:
        print()
    for transaction in report.long_transactions:
        print(_transaction(transaction))
    if report.problems:
        print()
    for problem in report.problems:
        print(f"problem ({problem.layer}): {problem.message}")


def _transaction(found: plait.TransactionInfo) -> str:
    who = repr(found.name) if found.name else f"producer {found.producer}"
    topics = ", ".join(found.topics[:SHOWN_TOPICS] + ["others"] * (len(found.topics) > SHOWN_TOPICS))
    return (
        f"transaction: {who} has been open for {found.open_ms // 1000} s, with a timeout of"
        f" {show_duration(found.timeout_ms)}; readers of {topics or 'what it wrote'} wait for it"
    )


def _sequencer(report: plait.Status) -> str:
    named = (f"server {s.id} ({s.address})" for s in report.servers if s.address == report.sequencer)
    return next(named, report.sequencer)
