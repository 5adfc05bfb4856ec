"""An optional ping, which tells a dead process from a dead or cut-off host."""

import asyncio
import importlib.util

from plait.errors import Invalid


def require_icmp() -> None:
    if importlib.util.find_spec("icmplib") is None:
        raise Invalid("the ICMP probe needs an extra: pip install 'plait[icmp]'")


async def host_answers(host: str, timeout: float) -> bool | None:
    """Whether `host` answers one ping in `timeout` seconds. None if this process may not send one."""
    require_icmp()
    import icmplib

    # Ping sockets are open to the groups in net.ipv4.ping_group_range, raw ones to CAP_NET_RAW.
    for raw in (False, True):
        try:
            async with asyncio.timeout(timeout):  # icmplib's own timeout leaves out the name lookup
                reply = await icmplib.async_ping(host, count=1, timeout=timeout, privileged=raw)
        except icmplib.SocketPermissionError:
            continue
        except (icmplib.ICMPLibError, TimeoutError):
            return False
        return bool(reply.is_alive)
    return None
