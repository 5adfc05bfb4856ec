"""Failure detectors, the skew estimator and the ICMP probe."""

import asyncio
import itertools
import math
import statistics
import sys
from random import Random

import icmplib
import pytest

from plait.clocks.detectors import DeadlineDetector, PhiAccrualDetector
from plait.clocks.skew import SkewEstimator
from plait.errors import Invalid
from plait.runtime.icmp import host_answers, require_icmp


def hear(detector, gaps):
    for now in itertools.accumulate(gaps, initial=0):
        detector.heard(now)
    return now


@pytest.mark.parametrize("beats", [0, 1, 500])
@pytest.mark.parametrize("make", [lambda: DeadlineDetector(1.5), lambda: PhiAccrualDetector(0.1)])
def test_a_pause_is_tolerated_and_silence_is_not(make, beats):
    detector, random = make(), Random(beats)
    assert not detector.suspects(1e9)
    now = hear(detector, [random.uniform(0.09, 0.11) for _ in range(beats)])
    assert not detector.suspects(now + 1.4)
    assert detector.suspects(now + 1.6)
    detector.reset(now + 100)
    assert not detector.suspects(now + 101.4)
    assert detector.suspects(now + 101.6)
    detector.heard(now + 102)
    assert not detector.suspects(now + 102)


@pytest.mark.parametrize("gaps", [[2.0], [0.1] * 9 + [1.7]])
def test_phi_adapts_to_a_peer_that_is_regularly_slow(gaps):
    detector = PhiAccrualDetector(0.1)
    now = hear(detector, [0.1] * 100 + gaps * 20)
    assert not detector.suspects(now + max(gaps))
    assert detector.suspects(now + 10)


def test_one_outage_does_not_blind_phi():
    detector = PhiAccrualDetector(0.1)
    assert detector.suspects(hear(detector, [0.1] * 100 + [3600, 0.1]) + 2.5)


@pytest.mark.parametrize("seed", range(10))
def test_phi_agrees_with_a_naive_twin(seed):
    random, detector = Random(seed), PhiAccrualDetector(0.1, min_deviation=0.001, window=20)
    gaps = [random.uniform(0.05, 0.5) for _ in range(2000)]
    now = hear(detector, gaps)
    fit = statistics.NormalDist(statistics.fmean(gaps[-20:]), statistics.pstdev(gaps[-20:]))
    assert detector.phi(now + 1.6) == pytest.approx(-math.log10(1 - fit.cdf(0.6)), rel=1e-3)


def test_phi_is_finite_and_rises_with_silence():
    detector = PhiAccrualDetector(0.1)
    detector.heard(0)
    phis = [detector.phi(now) for now in [-1e9, *(n / 1000 for n in range(10_000)), 1e12]]
    assert phis == sorted(phis)
    assert phis[0] == 0
    assert math.isfinite(phis[-1])


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
@pytest.mark.parametrize("name", ["interval", "threshold", "min_deviation", "tolerated_pause", "window"])
def test_bad_settings_are_named(name, bad):
    with pytest.raises(Invalid, match=name):
        PhiAccrualDetector(**{"interval": 0.1, name: bad})


@pytest.mark.parametrize("seed", range(10))
def test_the_true_skew_lies_within_the_uncertainty(seed):
    random, estimator = Random(seed), SkewEstimator()
    assert estimator.estimate() is None
    for skew in (250, -60_000):  # the peer's clock jumps
        trips = []
        for _ in range(30):
            sent, out, back = random.uniform(0, 1e9), random.expovariate(0.1), random.expovariate(0.1)
            trips.append(out + back)
            estimator.sample(int(sent), int(sent + out + skew), trips[-1] / 1000)
            found, uncertainty = estimator.estimate()
            assert abs(found - skew) <= uncertainty == pytest.approx(min(trips) / 2 + 1)


def test_loopback_answers_a_ping():
    answer = asyncio.run(host_answers("127.0.0.1", 30))
    if answer is None:
        pytest.skip("this process may not send pings")
    assert answer


@pytest.mark.parametrize(
    ("error", "answer"), [(icmplib.SocketPermissionError(False), None), (icmplib.NameLookupError("x"), False)]
)
def test_a_ping_that_cannot_be_sent(monkeypatch, error, answer):
    async def fail(*_, **__):
        raise error

    monkeypatch.setattr(icmplib, "async_ping", fail)
    assert asyncio.run(host_answers("127.0.0.1", 30)) is answer


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "icmplib", None)
    with pytest.raises(Invalid, match=r"plait\[icmp\]"):
        require_icmp()
