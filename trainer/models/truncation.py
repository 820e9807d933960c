"""Cuts a response short so that its row fits a model."""

from collections.abc import Callable

from core.data.rows import Turns


def truncated(response: Turns, fits: Callable[[Turns], bool]) -> Turns:
    """Cuts the end off the response's text. If not even its first character fits, the result is still too long."""
    # In a multi-turn response, drop the last exchange for as long as not even its answer's first character fits.
    while len(response) > 2 and response[-3].role == "assistant" and not fits(cut(response, 1)):
        response = response[:-2]
    if fits(response) or not fits(cut(response, 1)):
        return response
    enough, too_many = 1, len(response[-1].text)
    while too_many - enough > 1:
        middle = (enough + too_many) // 2
        enough, too_many = (middle, too_many) if fits(cut(response, middle)) else (enough, middle)
    return cut(response, enough)


def cut(response: Turns, characters: int) -> Turns:
    return (*response[:-1], response[-1]._replace(parts=(response[-1].text[:characters],)))
