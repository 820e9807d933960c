"""The server's queue, its turns and its connections, over real sockets, with a model whose batches can be held back."""

import re
import socket
from contextlib import suppress

import pytest

from benchmarks import clients
from core.protocol.job import EnsembleRule, ServedCost
from core.rows.sample import Labels, Sample, exchange
from tests.support.command import ROOT, wait_until
from tests.support.serving import MAX_LENGTH, health, refusals, serving_here
from trainer.server import connections, routes

ROW = {"prompt": "is it safe", "response": "no"}
LARGE = {"rows": [{"prompt": "red " * 90, "response": f"{number}"} for number in range(300)]}


def alone(member, prompt, response):
    """The score from the code that `score` runs."""
    user, assistant = exchange(prompt, response)
    sample = Sample(file="", number=1, prompt=(user,), responses=((assistant,),), labels=Labels.unranked(1))
    return member.score([member.tokenize(sample, list)])[0].scores[0]


def near(expected):
    return pytest.approx(expected, abs=1e-5)


def send(client, body):
    return clients.connect(client.port, clients.request("/v1/score", body))


def test_more_requests_than_may_be_in_progress_wait_and_get_their_own_scores(member, gate):
    with serving_here(member, max_waiting=4) as client:
        sent = [send(client, {"prompt": "Q", "response": f"{number}"}) for number in range(40)]
        wait_until(lambda: health(client)["waiting"] == 40)
        gate.open()
        replies = list(map(clients.reply_on, sent))
        assert max(map(len, gate.batches)) <= 4 and health(client)["queued_bytes"] == 0
    assert replies == [(200, {"score": near(alone(member, "Q", f"{number}"))}) for number in range(40)]


def test_a_full_queue_gives_a_429_that_is_counted(member, gate):
    with serving_here(member, queue_bytes=1 << 20) as client:
        first = send(client, ROW | {"notes": "x" * 400_000})
        wait_until(lambda: gate.batches)
        refused = client.post("/v1/score", json=ROW | {"notes": "x" * 400_000})
        assert (refused.status_code, refused.json()["cause"], refused.headers["Retry-After"]) == (
            429,
            "queue_full",
            "1",
        )
        gate.open()
        assert client.post("/v1/score", json=ROW).is_success and clients.reply_on(first)[0] == 200
        assert client.post("/v1/rewards", json=ROW).status_code == 404
        with clients.connect(client.port, b"\x16\x03\x01 hello\r\n\r\n") as garbled:
            assert garbled.recv(12) == b"HTTP/1.1 400"
        assert refusals(client) == {"queue_full": 1, "no_route": 1, "not_http": 1}


def test_millions_of_values_are_refused_unparsed_and_the_same_characters_in_a_text_are_not(member):
    with serving_here(member) as client:
        values = b"[]," * 1_100_000
        quotes = b'\\\\\\"a' * 70_000  # five bytes each, so the chunks that are counted end at every place in them
        for notes, status in ((b'["\\\\",%b0]' % values, 413), (b'"%b\\"%b"' % (quotes, values), 200)):
            body = b'{"prompt": "Q", "response": "R", "notes": %b}' % notes
            assert client.post("/v1/score", content=body).status_code == status


def test_a_small_request_goes_ahead_of_large_ones_and_abandoned_ones_are_not_computed(member, gate, monkeypatch):
    queued, submit = [], routes.Workers.submit
    monkeypatch.setattr(routes.Workers, "submit", lambda *given: (submit(*given), queued.append(len(given[1])))[0])
    with serving_here(member) as client:
        large = [send(client, LARGE) for _ in range(6)]
        wait_until(lambda: len(queued) == 4 and gate.batches)
        small = send(client, ROW)
        wait_until(lambda: 1 in queued)
        gate.turns.release(2)  # the batch that was running, and one more
        assert clients.reply_on(small)[0] == 200
        for connection in large:
            connection.close()
        wait_until(lambda: health(client)["waiting"] == 0)
        gate.open()
        assert client.post("/v1/score", json=ROW).is_success
        assert health(client)["responses_scored"] < 10 and refusals(client) == {"abandoned": 6}


def test_a_row_that_takes_several_steps_keeps_its_order(member):
    responses = [f"{number % 7} {number // 250}" for number in range(600)]
    expected = {each: alone(member, "Q", each) for each in set(responses)}
    with serving_here(member) as client:
        reply = client.post("/v1/score", json={"rows": [ROW, {"prompt": "Q", "responses": responses}]}).json()
    assert reply["results"] == [
        {"score": near(alone(member, **ROW))},
        {"scores": near(list(map(expected.get, responses)))},
    ]


def test_a_failure_in_a_batch_fails_only_its_own_request(member, gate, monkeypatch):
    score = member.score

    def failing(rows, on_progress):
        scored = score(rows, on_progress)
        if any(len(tokens) > 100 for row in rows for tokens in row.sequences.values()):
            raise MemoryError
        return scored

    monkeypatch.setattr(member, "score", failing)
    with serving_here(member) as client:
        sent = [send(client, body) for body in (ROW, ROW, ROW | {"prompt": "red " * 120}, ROW)]
        wait_until(lambda: health(client)["waiting"] == 4)
        gate.open()
        assert [clients.reply_on(each)[0] for each in sent] == [200, 200, 503, 200]
        assert refusals(client) == {"out_of_memory": 1}


def test_a_cost_is_taken_from_the_reward_and_both_are_given(member, other):
    reward, cost = alone(member, **ROW), alone(other, **ROW)
    served = ServedCost(members=1, ensemble=EnsembleRule(is_cost=True), weight=2.5)
    with serving_here(member, other, cost=served) as client:
        total = near(reward - 2.5 * cost)
        assert client.post("/v1/score", json=ROW).json() == {"score": total, "reward": near(reward), "cost": near(cost)}
        assert client.post("/get_reward", json={"prompts": [ROW["prompt"]], "responses": ["no"]}).json() == {
            "rewards": [total],
            "scores": [total],
            "extra_logs": {"rm_reward": [near(reward)], "cm_cost": [near(cost)]},
        }
        found = health(client)
    assert (found["kind"], found["cost_weight"], [each["kind"] for each in found["models"]]) == (
        "rm",
        2.5,
        ["rm", "cm"],
    )


def test_a_cost_model_alone_gives_no_reward(member):
    with serving_here(member, is_cost=True) as client:
        for body in ({"query": ["USER: Q ASSISTANT: no </s>"]}, {"prompts": ["Q"], "responses": ["no"]}):
            reply = client.post("/get_reward", json=body)
            assert reply.status_code == 404 and "--cost CM" in reply.json()["error"]
        reply = client.post("/v1/score", json={"prompt": "Q", "response": "no"})
        assert reply.json() == {"score": near(alone(member, "Q", "no"))} and reply.headers["Scorewright-Kind"] == "cm"
        assert refusals(client) == {"no_route": 2}
        assert health(client)["models"][0]["error_rates"]["miss_rate"] is None


def test_truncation_keeps_the_prompt_and_is_reported(member):
    text = "red " * 20_000
    fitting = max(size for size in range(600, 800) if alone_fits(member, text[:size]))
    expected, opened = near(alone(member, "Q", text[:fitting])), "USER: Q ASSISTANT:"
    with serving_here(member, too_long="truncate") as client:
        assert client.post("/v1/score", json={"prompt": "Q", "responses": [text, "no"]}).json() == {
            "scores": [expected, near(alone(member, "Q", "no"))],
            "truncated": [True, False],
        }
        # The second response ends with an assistant header of its own, so only `prompts` shows where it starts.
        queries = [f"{opened} {text[:2000]}</s>", f"{opened} {text[:2000]} ASSISTANT: hello"]
        for body in ({"query": queries[:1]}, {"query": queries[1:], "prompts": [opened]}):
            reply = client.post("/get_reward", json=body).json()
            assert (reply["rewards"], reply["extra_logs"]) == ([expected], {"scorer_truncated": [1]})
        long_prompt = client.post("/get_reward", json={"query": [f"USER: {text[:2000]} ASSISTANT: no"]})
        assert long_prompt.status_code == 422 and "does not make it fit" in long_prompt.json()["error"]
        assert health(client)["truncated"] == 3 and refusals(client) == {"too_long": 1}


def alone_fits(member, response):
    return len(member.pretrained.chat.tokens(exchange("Q", response))) <= MAX_LENGTH


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/sc", clients.head("/v1/score", 1000)], ids=["idle", "line", "headers"]
)
def test_stalled_connections_make_way_and_one_that_is_being_served_does_not(member, gate, sent, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS_WHEN_FULL", 0.1)
    with serving_here(member, max_connections=16, queue_bytes=0, max_waiting=2) as client:
        first = send(client, ROW)
        wait_until(lambda: gate.batches)
        with clients.holding(client.port, 24, sent):
            second = send(client, ROW)
            wait_until(lambda: health(client)["waiting"] == 2)
            gate.open()
            assert [clients.reply_on(each)[0] for each in (first, second)] == [200, 200]
            assert refusals(client).keys() == {"stalled"}


def test_a_body_that_never_ends_gets_a_408(member, monkeypatch):
    monkeypatch.setattr(routes, "BODY_TIMEOUT_SECONDS", 0.05)
    with serving_here(member) as client:
        assert clients.reply_on(clients.connect(client.port, clients.head("/v1/score", 9) + b"{"))[0] == 408
        assert refusals(client) == {"slow_body": 1}


def test_a_stop_waits_for_accepted_requests_and_not_for_stalled_clients(member, gate, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS_WHEN_STOPPING", 0.05)
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.02)
    with serving_here(member, max_waiting=1) as client, clients.trickling(client.port, 2):
        sent = [send(client, ROW) for _ in range(3)]
        wait_until(lambda: health(client)["waiting"] == 3)
        client.server.should_exit = True
        wait_until(lambda: len(client.server.server_state.connections) == 3)
        gate.open()
        assert [clients.reply_on(each)[0] for each in sent] == [200] * 3
        client.thread.join(30)
        assert not client.thread.is_alive()


@pytest.mark.slow
def test_a_client_that_never_reads_is_dropped(member, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 1)
    with serving_here(member) as client, clients.not_reading(client.port, 1):
        assert client.post("/v1/score", json=ROW).is_success
        wait_until(lambda: refusals(client) == {"stalled": 1}, pause=0.1)


def test_a_client_cannot_fill_the_memory_with_requests_sent_ahead(member):
    with serving_here(member) as client, socket.create_connection(("127.0.0.1", client.port), timeout=60) as flooding:
        with suppress(ConnectionError):
            flooding.sendall(clients.request("/v1/score", ROW, closes=False) * 100_000)
        wait_until(lambda: refusals(client) == {"stalled": 1}, seconds=30)


def test_the_reference_lists_the_keys_of_health(member):
    page = (ROOT / "docs" / "reference" / "server.md").read_text()
    names = re.findall(r"^- (.*?):", page.partition("### GET /health")[2].partition("\n#")[0], re.MULTILINE)
    with serving_here(member) as client:
        assert set(re.findall(r"\w+", " ".join(names))) == health(client).keys() - {"format_version"}
