"""Logs the changes of a cluster that an operator looks for after an incident."""

import logging

from plait.log.state import State
from plait.wire.messages import Problem

logger = logging.getLogger("plait")


class Chronicle:
    def __init__(self, state: State) -> None:
        self._state = state
        self._up: dict[int, bool] = {}
        self._sequencer: int | None = None
        self._outage: Problem | None = None

    def note_members(self) -> None:
        state = self._state
        up = {server.id: server.up for server in state.members()}
        for server in state.members():
            if self._up.get(server.id, server.up) != server.up:
                standing = "up" if server.up else "down"
                self._say(f"server_{standing}", server.id, standing)
        if state.sequencer != self._sequencer and state.sequencer in up:
            self._say("sequencer", state.sequencer, "the sequencer")
        self._up, self._sequencer = up, state.sequencer

    def note_outage(self, outage: Problem | None) -> None:
        if outage and not (self._outage and self._outage.layer == outage.layer):
            logger.warning(
                "appends wait: %s", outage.message, extra={"event": "outage", "layer": outage.layer}
            )
        elif self._outage and not outage:
            logger.info("appends go on", extra={"event": "outage_over"})
        self._outage = outage

    def _say(self, event: str, server: int, standing: str) -> None:
        state = self._state
        fields = {"event": event, "server": server, "cut": state.head.cut}
        logger.info("server %d (%s) is %s", server, state.servers[server].address, standing, extra=fields)
