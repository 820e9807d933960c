"""Runs `scorewright serve` on a free loopback port."""

import re
from contextlib import contextmanager

import httpx

from tests.support.command import finish, start


@contextmanager
def serving(*arguments, **options):
    process = start("serve", *arguments, "--port", 0, **options)
    try:
        announced = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())
        assert announced, process.communicate()
        with httpx.Client(base_url=announced[0], timeout=120, trust_env=False) as client:
            yield client
    finally:
        process.terminate()
        finish(process)
