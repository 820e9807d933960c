"""Accepts connections up to the file limit, and drops those whose clients keep the server waiting.

uvicorn alone accepts until no file is left, and has no timeout for a request's headers or for an unread reply.

Reference: server > Many clients > Connections

The server raises its limit on open files as far as it may, for up to 16,384 connections. When they run out, it drops
those that have kept it waiting longest, if that is over half a second: idle ones, ones that send less than 16 KiB a
second, and ones that do not read their reply. Otherwise such a connection is dropped after 75 s. If all are being
served, new clients wait.

Reference: server > Stopping

On SIGTERM the server takes no new connections, answers every request that it has accepted, however long that takes, and
exits with 0. It then waits only 5 s for a client that has stalled. Ctrl-C stops it at once. If a micro-batch runs for
`compute.hang_minutes`, the server fails.
"""

import asyncio
import resource
import socket
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h11
import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from trainer.server.admission import Tally

MAX_CONNECTIONS = 16_384
SPARE_FILES = 64
ACCEPTED_AT_ONCE = 128
KEEP_ALIVE_SECONDS = 30
"""Longer than most clients keep an idle connection, so that the server seldom closes one as it is being reused."""
STALL_SECONDS = 75
"""Longer than a body may take, so that a slow one gets its 408."""
STALL_SECONDS_WHEN_FULL = 0.5
STALL_SECONDS_WHEN_STOPPING = 5
MIN_BYTES_PER_SECOND = 16 << 10
MAX_PIPELINED_BYTES = 1 << 20
SWEEP_SECONDS = 1
PAUSE_SECONDS = 0.05


def connection_limit() -> int:
    """Raises the soft limit on open files to the hard one, and returns how many connections there is room for."""
    files, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # a container's hard limit may be above the kernel's own
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        files = hard
    return max(1, min(MAX_CONNECTIONS, files - len(list(Path("/proc/self/fd").iterdir())) - SPARE_FILES))


class Connection(H11Protocol):
    def __init__(self, tally: Tally, **options: Any) -> None:
        super().__init__(**options)
        self._tally, self._is_counted = tally, False
        self._kept_up_until = time.monotonic()

    def stalled_seconds(self, now: float) -> float:
        """Returns how long the server has waited for the client, less the time that the client's bytes have earned."""
        cycle = self.cycle
        is_being_served = cycle and not (cycle.more_body or cycle.response_complete or self.flow.write_paused)
        return 0 if is_being_served or self._is_counted else now - self._kept_up_until

    def drop(self, problem: str) -> None:
        self._is_counted = True
        self._tally.refuse("stalled", problem)
        self.transport.abort()  # closing would wait for the client to read

    def data_received(self, data: bytes) -> None:
        self._kept_up_until = min(time.monotonic(), self._kept_up_until + len(data) / MIN_BYTES_PER_SECOND)
        # uvicorn reads on for each request that it answers, and h11 would buffer the later ones without limit.
        if self.conn.their_state is h11.DONE and len(self.conn.trailing_data[0]) > MAX_PIPELINED_BYTES:
            return self.drop("a client sent request after request without waiting for the replies.")
        return super().data_received(data)

    def on_response_complete(self) -> None:
        self._kept_up_until = time.monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._is_counted = True
        self._tally.refuse("not_http", "a client sent something other than HTTP. The server has no TLS.")
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.cycle and not self.cycle.response_complete and not self._is_counted:
            self._tally.refuse("abandoned", "a client left before its reply. Its timeout may be too short.")
        super().connection_lost(exc)


class HttpServer(uvicorn.Server):
    """Once `should_exit` is set, it stops accepting and answers every request that it has, however long that takes."""

    def __init__(self, app: FastAPI, listener: socket.socket, max_connections: int, tally: Tally) -> None:
        options: dict[str, Any] = {"loop": "asyncio", "ws": "none", "lifespan": "off", "proxy_headers": False}
        # uvicorn would log a warning for each bad request, and the tally counts those.
        options |= {"access_log": False, "log_level": "error", "timeout_keep_alive": KEEP_ALIVE_SECONDS}
        super().__init__(uvicorn.Config(app, **options))
        self._listener, self._max_connections, self._tally = listener, max_connections, tally

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._accepting, self._sweeping = asyncio.create_task(self._accept()), asyncio.create_task(self._sweep())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        await super().shutdown()
        self._sweeping.cancel()

    async def _accept(self) -> None:
        loop, state = asyncio.get_running_loop(), self.server_state
        self._listener.setblocking(False)
        while True:
            clients = []
            try:
                clients.append((await loop.sock_accept(self._listener))[0])
                # Taking the others who are waiting too lets their requests share a batch.
                while len(clients) < min(ACCEPTED_AT_ONCE, self._max_connections - len(state.connections)):
                    clients.append(self._listener.accept()[0])
            except BlockingIOError:
                pass
            except OSError:  # the host is short of files or memory, or a client has gone
                await asyncio.sleep(PAUSE_SECONDS)
            await asyncio.gather(*map(self._connect, clients))
            # While every connection is being served, new clients wait in the kernel's queue.
            while len(state.connections) > self._max_connections:
                dropped = self._drop_stalled(STALL_SECONDS_WHEN_FULL, 1 + self._max_connections // 8)
                await asyncio.sleep(0 if dropped else PAUSE_SECONDS)

    async def _connect(self, client: socket.socket) -> None:
        options = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        with suppress(OSError):
            # asyncio sets this only if the listener names its protocol. Without it a reply could wait 40 ms.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                partial(Connection, self._tally, **options), client
            )

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._drop_stalled(STALL_SECONDS_WHEN_STOPPING if self.should_exit else STALL_SECONDS, MAX_CONNECTIONS)

    def _drop_stalled(self, seconds: float, most: int) -> int:
        """Drops the connections that have stalled for longer than this, the worst first. Returns how many."""
        now, connections = time.monotonic(), self.server_state.connections
        stalled = [each for each in connections if isinstance(each, Connection) and each.stalled_seconds(now) > seconds]
        worst = sorted(stalled, key=lambda each: -each.stalled_seconds(now))[:most]
        for connection in worst:
            connection.drop("a connection was dropped, as its client was not sending a request or reading its reply.")
        return len(worst)
