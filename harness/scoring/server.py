"""`scorewright serve`: checks the address and the token, and launches the scoring server."""

import hashlib
import ipaddress
import socket
from pathlib import Path

from core.base.errors import BadInput, Interrupted, NoResources, Stopped
from core.data.reader import SampleReader
from core.protocol.events import Event, ServerReady
from core.protocol.job import Serving
from harness.console.terminal import echo
from harness.scoring.scorers import Scorers


def resolve_listen_address(host: str, port: int) -> tuple[str, int]:
    """Resolves the address and checks that it is free, before any weights are loaded. Port 0 becomes a free port."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server((str(address[0]), port), family=family) as probe:
            return str(address[0]), int(probe.getsockname()[1])
    except OSError as error:
        raise NoResources(f"cannot listen on {host}:{port}: {error.strerror}.", "Change --host or --port.") from error


def read_token(given: str | None, file: Path | None) -> str | None:
    try:
        token = file.read_text(encoding="utf-8-sig") if file else given
    except (OSError, ValueError) as error:
        raise BadInput(f"--token-file: {file} cannot be read.") from error
    if token is not None and not token.strip():
        raise BadInput("the token is empty.", "Give one, or leave it out to serve without authentication.")
    return token and token.strip()


def serve(scorers: Scorers, address: tuple[str, int], token: str | None, max_waiting: int) -> None:
    session, (host, port), (ensemble,) = scorers.session, address, scorers.ensembles
    if scorers.recipe.data.where:
        raise BadInput("data.where leaves rows out, and a server must answer every row.")
    SampleReader("score", scorers.recipe)  # a bad mapping is refused now, and not in each request
    if not token and not ipaddress.ip_address(host).is_loopback:
        session.reporter.note(f"warning: anyone who reaches {host} can use this server. Set SCOREWRIGHT_TOKEN.")
    for member in ensemble.members:  # /health shows these names, and a full path may reveal a user name
        member.name = "/".join(Path(member.name).parts[-2:])
    serving = Serving(
        host=scorers.launcher.runtime.listen_host(host),
        port=port,
        token_sha256=token and hashlib.sha256(token.encode()).hexdigest(),
        max_waiting=max_waiting,
        replicas=scorers.recipe.compute.ranks_per_node,
    )
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def announce(event: Event) -> None:
        if isinstance(event, ServerReady):
            echo(f"Serving on {url} (POST /v1/score, POST /get_reward, GET /health)")

    session.on_event = announce
    try:
        scorers.launch({}, serving=serving, published=address)
    except Interrupted as error:  # Ctrl-C and SIGTERM are how a server ends, so neither is an error to print
        raise SystemExit(error.exit_code) from None
    except Stopped:
        return
