"""What a run on one node opens to the network."""

from ipaddress import ip_address

import psutil
import pytest

from tests.support.command import processes_of, start
from tests.support.faults import kill_everything, wait_for_step


@pytest.mark.slow
def test_its_processes_listen_only_on_the_loopback_interface(command, tmp_path):
    process = start(*command, "--cpu-ranks", 2, "--out", run := tmp_path / "run")
    try:
        wait_for_step(run, 1, process)
        sockets = [each for own in processes_of(run, "trainer") for each in own.net_connections()]
    finally:
        kill_everything(run, process)
    addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert addresses and all(ip_address(each).is_loopback for each in addresses), addresses
