"""The queue is bounded by bytes, and always has room for a small request beside large ones."""

from contextlib import ExitStack

import pytest

from trainer.server.admission import Admission, Refused

MIB = 1 << 20


def fill(admission, stack, size, is_whole=True):
    """Adds requests until one is refused, and returns how many were not."""
    for count in range(100_000):
        ticket = stack.enter_context(admission.ticket())
        try:
            (ticket.enter if is_whole else ticket.receive)(size)
        except Refused as refused:
            assert refused.status == 429
            return count
    raise AssertionError("nothing was refused")


def test_thousands_wait_within_the_bytes_and_give_them_back():
    admission = Admission(64 * MIB, 64)
    with ExitStack() as stack:
        assert fill(admission, stack, 8000) == admission.waiting > 2500
        assert 63 * MIB < admission.held_bytes <= 64 * MIB
    assert admission.waiting == admission.held_bytes == 0


@pytest.mark.parametrize("is_whole", [True, False])
def test_large_bodies_of_every_size_leave_room_for_small_ones(is_whole):
    admission = Admission(512 * MIB, 64)
    with ExitStack() as stack:
        for size in (64 * MIB, 8 * MIB, MIB, 100_000):
            assert fill(admission, stack, size, is_whole) > 0
        assert fill(admission, stack, 8000) > 2000


def test_a_request_larger_than_the_queue_is_taken_when_it_is_alone():
    with ExitStack() as stack:
        assert fill(Admission(MIB, 64), stack, 8 * MIB) == 1


def test_with_no_queue_the_limit_is_on_whole_requests_of_any_size():
    with ExitStack() as stack:
        admission = Admission(0, 3)
        for _ in range(10):
            stack.enter_context(admission.ticket()).receive(100)
        assert fill(admission, stack, 64 * MIB) == 3
