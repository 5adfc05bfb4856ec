"""The files in deploy/ keep in step with the command line. `rehearsal` runs them."""

import re
from dataclasses import fields

import pytest

from plait.cli.config import Config
from tests.deploy.containers import ROOT

SETTINGS = {setting.name for setting in fields(Config)} - {"insecure"} | {"config"}
OF_CLIENTS = {"server", "login", "user", "password_file", "ca"}
OF_COMPOSE = {"host", "bind"}


@pytest.mark.parametrize(
    "name",
    ["Dockerfile", "compose.yaml", "plait.service", "kubernetes/servers.yaml", "kubernetes/workers.yaml"],
)
def test_every_setting_exists_and_none_turns_security_off(name):
    text = (ROOT / "deploy" / name).read_text()
    variables = {found.lower() for found in re.findall(r"PLAIT_(\w+)", text)}
    serving = "".join(re.findall(r"plait serve.*|- serve\n(?: +- .*\n)*", text))
    flags = {found.replace("-", "_") for found in re.findall(r"--([\w-]+)", serving)}
    assert variables | flags
    assert flags <= SETTINGS and variables <= SETTINGS | OF_CLIENTS | OF_COMPOSE
