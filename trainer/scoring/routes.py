"""The server's routes. docs/serving.md describes them."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from fastapi import Request
from starlette.requests import ClientDisconnect

from core.base.documents import FORMAT_VERSION
from core.base.explain import explain
from core.base.hashing import sha256_of_listing
from core.data.limits import MAX_ROW_BYTES
from core.data.rows import Sample, Turn, characters
from core.protocol.job import Scoring
from core.protocol.scores import combine
from core.recipe.schema import Recipe
from trainer.models.loaded_member import LoadedMember, Tokenized
from trainer.scoring.requests import Parsed, Refused, parse_get_reward, parse_score, read_body
from trainer.scoring.workers import Workers

READING_THREADS = 4
MAX_CHARACTERS = 8_000_000
MAX_PIXEL_BYTES = 256 << 20
BODY_TIMEOUT_SECONDS = 60


class Service:
    def __init__(self, scoring: Scoring, recipe: Recipe, members: Sequence[LoadedMember], workers: Workers) -> None:
        assert scoring.serving is not None
        self._scoring, self._serving, self._members, self._workers = scoring, scoring.serving, members, workers
        self._readers = ThreadPoolExecutor(READING_THREADS)
        self._recipe, self._waiting = recipe, 0

    async def health(self) -> dict[str, Any]:
        """Reports the server's status and models. It needs no token, because a load balancer has none."""
        members = self._scoring.members
        hashes = [sha256_of_listing(member.files) for member in members]
        return {
            "format_version": FORMAT_VERSION,
            "status": "ok",
            "sha256": hashes[0]
            if len(hashes) == 1
            else sha256_of_listing({str(at): each for at, each in enumerate(hashes)}),
            "models": [
                {"name": member.name, "sha256": digest, "files": member.files}
                for member, digest in zip(members, hashes, strict=True)
            ],
            "ensemble": self._scoring.ensemble.method,
            "max_length": min(member.max_length for member in self._members),
            "waiting": self._waiting,
            "requests_scored": self._workers.requests,
            "batches": self._workers.batches,
        }

    async def score(self, request: Request) -> dict[str, Any]:
        is_multimodal = all(member.pretrained.is_multimodal for member in self._members)
        parsed, scores = await self._answer(request, lambda body: parse_score(body, self._recipe, is_multimodal))
        results = [
            {"scores": row_scores} if is_list else {"score": row_scores[0]}
            for row_scores, is_list in zip(scores, parsed.is_list, strict=True)
        ]
        return {"results": results} if parsed.has_rows else results[0]

    async def get_reward(self, request: Request) -> dict[str, Any]:
        _, scores = await self._answer(
            request, lambda body: parse_get_reward(body, self._members[0].pretrained.chat.frame[0])
        )
        rewards = [row_scores[0] for row_scores in scores]
        return {"rewards": rewards, "scores": rewards, "extra_logs": {}}

    async def _answer(
        self, request: Request, parse: Callable[[dict[str, Any]], Parsed]
    ) -> tuple[Parsed, list[list[Any]]]:
        self._check_token(request)
        if self._waiting >= self._serving.max_waiting:
            raise Refused(429, f"{self._waiting} requests are waiting already. Try again shortly.")
        self._waiting += 1
        try:
            body = await _body_of(request)
            parsed, rows = await asyncio.wrap_future(self._readers.submit(self._read, body, parse))
            scored = await asyncio.wrap_future(self._workers.submit(rows))
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise Refused(503, explain(error).problem) from error
        finally:
            self._waiting -= 1
        combined = [
            combine(self._with_prompt(sample), by_member, self._scoring.members, self._scoring.ensemble)
            for sample, *by_member in zip(parsed.samples, *scored, strict=True)
        ]
        for sample, result in zip(parsed.samples, combined, strict=True):
            _refuse_unscored(sample.place, result.reasons)
        return parsed, [result.scores for result in combined]

    def _with_prompt(self, sample: Sample) -> Sample:
        """Recovers the prompt from templated text, because the `random` ensemble picks its member by prompt."""
        first = sample.responses[0][0]
        if first.role != "templated" or not (opening := self._members[0].pretrained.chat.frame[0].rstrip()):
            return sample
        return sample.model_copy(update={"prompt": (Turn("templated", (first.text.rpartition(opening)[0],)),)})

    def _read(self, body: bytes, parse: Callable[[dict[str, Any]], Parsed]) -> tuple[Parsed, list[list[Tokenized]]]:
        parsed = parse(read_body(body))
        prompts = sum(characters(sample.prompt) * len(sample.responses) for sample in parsed.samples)
        if prompts + sum(characters(each) for sample in parsed.samples for each in sample.responses) > MAX_CHARACTERS:
            limit = f"at most {MAX_CHARACTERS:,} characters, counting a prompt once for each of its responses"
            raise Refused(413, f"a request may hold {limit}.")
        pixel_bytes = 0
        rows: list[list[Tokenized]] = [[] for _ in self._members]
        for sample in parsed.samples:
            for member, member_rows in zip(self._members, rows, strict=True):
                member_rows.append(member.tokenize(sample, parsed.load))
                _refuse_unscored(sample.place, member_rows[-1].unscored.reasons)
            pixel_bytes += sum(image.values.nbytes for image in rows[0][-1].pixels)
            if pixel_bytes > MAX_PIXEL_BYTES:
                raise Refused(413, f"the decoded images exceed {MAX_PIXEL_BYTES >> 20} MiB. Send fewer.")
        return parsed, rows

    def _check_token(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = hashlib.sha256(token.strip().encode("latin-1")).hexdigest()
        wanted = self._serving.token_sha256
        if wanted and not (scheme.lower() == "bearer" and hmac.compare_digest(given, wanted)):
            raise Refused(401, "this server needs the header `Authorization: Bearer TOKEN`.")


def _refuse_unscored(place: str, reasons: Sequence[str | None]) -> None:
    if reason := next(filter(None, reasons), None):
        raise Refused(422, f"{place}: {reason}")


async def _body_of(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_ROW_BYTES:
                    raise Refused(413, f"the body is over the limit of {MAX_ROW_BYTES >> 20} MiB.")
    except (TimeoutError, ClientDisconnect) as error:
        raise Refused(408, f"the body did not arrive within {BODY_TIMEOUT_SECONDS} s.") from error
    return bytes(body)
