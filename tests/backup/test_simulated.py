"""A few seeds of the campaign: even ones on a single server, odd ones on a cluster, half with a bucket."""

import pytest

from tests.backup.campaign import Campaign


@pytest.mark.parametrize("seed", range(4))
def test_every_backup_restores_its_cut(seed):
    Campaign(seed).run()
