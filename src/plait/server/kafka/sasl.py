"""SaslHandshake and SaslAuthenticate."""

from plait.errors import Denied
from plait.server.access.gate import Gate
from plait.server.kafka.calls import Caller, Handlers
from plait.wire.kafka import messages as m
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code


class Sasl:
    """A login that is merely put off closes its connection unanswered, since Kafka's clients then retry."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self.handlers: Handlers = {Api.SaslHandshake: self._choose, Api.SaslAuthenticate: self._step}

    async def _choose(self, request: m.SaslHandshakeRequest, caller: Caller) -> m.SaslHandshakeReply:
        offered = self._gate.mechanisms(caller.connection)
        try:
            self._gate.choose(caller.connection, request.mechanism)
        except Denied as refusal:
            caller.connection.close_after_reply(str(refusal))
            unknown = request.mechanism not in offered
            return m.SaslHandshakeReply(
                Code.UNSUPPORTED_SASL_MECHANISM if unknown else Code.ILLEGAL_SASL_STATE, offered
            )
        return m.SaslHandshakeReply(Code.NONE, offered)

    async def _step(self, request: m.SaslAuthenticateRequest, caller: Caller) -> m.SaslAuthenticateReply:
        try:
            return m.SaslAuthenticateReply(await self._gate.step(caller.connection, request.auth_bytes))
        except Denied as refusal:
            caller.connection.close_after_reply(str(refusal))
            return m.SaslAuthenticateReply(b"", Code.SASL_AUTHENTICATION_FAILED, str(refusal))
