"""Why a server cannot be reached, and what its user might do about it."""

import ssl
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple, Self

from plait.runtime.seams import HungUpOnTls, reason_of

# OpenSSL's X509_V_ERR_ codes for a chain that ends at no authority that we trust.
_UNKNOWN_AUTHORITY = (2, 19, 20, 21)


class Cause(Enum):
    SILENCE = auto()
    OBJECTION = auto()  # something is there, and it or we will not go on
    UNKNOWN_AUTHORITY = auto()


class Trouble(NamedTuple):
    words: str = "it does not answer"
    cause: Cause = Cause.SILENCE

    @classmethod
    def of(cls, error: Exception) -> Self:
        """From the failure to connect."""
        if isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _UNKNOWN_AUTHORITY:
            return cls(reason_of(error), Cause.UNKNOWN_AUTHORITY)
        answered = isinstance(error, ssl.SSLError | HungUpOnTls)
        return cls(reason_of(error), Cause.OBJECTION if answered else Cause.SILENCE)


def advice_on(troubles: Iterable[Trouble]) -> str:
    """The end of a message that lists them."""
    causes = {trouble.cause for trouble in troubles}
    if Cause.UNKNOWN_AUTHORITY in causes:
        return "; PLAIT_CA, or the login's `ca`, must name the `ca.pem` that signed its certificate"
    return "" if Cause.OBJECTION in causes else "; is `plait serve` running there?"
