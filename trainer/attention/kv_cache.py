"""The keys and values of a batch that is being generated. A prompt's are kept once, for all its responses."""

from collections.abc import Callable, Sequence

import torch

from trainer.batching.packing import send

Layer = tuple[torch.Tensor, torch.Tensor]
"""Keys and values, each (prompts or responses, heads, tokens, head size)."""
Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
HAS_OUT_DTYPE = "dtype" in torch.ops.aten.bmm.overloads()
"""False before torch 2.8, which --allow-unpinned admits."""


def compaction(is_kept: Sequence[bool]) -> list[int]:
    """Returns the old index of each kept item. The last ones fill the gaps, so that few have to move."""
    count = sum(is_kept)
    last = (index for index in range(count, len(is_kept)) if is_kept[index])
    return [index if is_kept[index] else next(last) for index in range(count)]


class KvCache:
    """Each forward pass either computes some of the prompts, or one more token of every unfinished response.

    A pass visits the layers in order, so they are told apart by counting.
    """

    def __init__(self, lengths: Sequence[int], responses: int, new_tokens: int, device: torch.device) -> None:
        """`lengths` has each prompt's. Each prompt has this many `responses`, of up to `new_tokens` tokens."""
        self._lengths, self._width, self._new_tokens, self._device = list(lengths), responses, new_tokens, device
        self._seats = [(prompt, number) for prompt in range(len(lengths)) for number in range(responses)]
        """For each unfinished response, its prompt and its number."""
        self._prompts: list[Layer] = []
        self._responses: list[Layer] = []
        self._layer = self._written = 0
        self._filling: Sequence[int] = ()
        self._masks: dict[int | None, torch.Tensor] = {}
        self._index_seats()

    @property
    def is_decoding(self) -> bool:
        return self._written > 0

    def begin_prompts(self, prompts: Sequence[int]) -> None:
        self._layer, self._filling = 0, prompts

    def begin_token(self) -> None:
        self._layer, self._written = 0, self._written + 1

    def store_prompts(self, key: torch.Tensor, value: torch.Tensor) -> None:
        """Takes one layer's keys and values of a pack of prompts, as (tokens, heads, head size)."""
        if self._layer == len(self._prompts):
            self._prompts.append(_allocate(key, value, len(self._lengths), max(self._lengths), torch.zeros))
            self._responses.append(_allocate(key, value, len(self._seats), self._new_tokens, torch.empty))
        lengths = [self._lengths[prompt] for prompt in self._filling]
        for stored, states in zip(self._prompts[self._layer], (key, value), strict=True):
            for prompt, own in zip(self._filling, states.split(lengths), strict=True):
                stored[prompt, :, : len(own)] = own.transpose(0, 1)
        self._layer += 1

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> torch.Tensor:
        """Stores each response's newest token, and attends from it. All are (responses, heads, head size)."""
        count, written, longest = len(self._seats), self._written, max(self._lengths)
        shared_keys, shared_values = (each[: len(self._lengths), :, :longest] for each in self._prompts[self._layer])
        own_keys, own_values = (each[:count, :, :written] for each in self._responses[self._layer])
        own_keys[:, :, -1], own_values[:, :, -1] = key, value
        self._layer += 1

        query = query.unflatten(1, (key.shape[1], -1))  # the query heads that share a key head act as its queries
        logits = torch.cat(
            [self._times_prompts(_fp32_product, query, shared_keys.mT), _fp32_product(query, own_keys.mT)], -1
        )
        logits *= scale or query.shape[-1] ** -0.5
        if softcap:
            logits = torch.tanh(logits / softcap) * softcap
        logits[..., :longest].masked_fill_(self._hidden_in_prompts(window), -torch.inf)
        if window and written > window:
            logits[..., longest:-window] = -torch.inf
        to_prompt, to_own = logits.softmax(-1).to(value.dtype).split([longest, written], -1)
        output: torch.Tensor = self._times_prompts(torch.matmul, to_prompt, shared_values) + to_own @ own_values
        return output.flatten(1, 2)

    def keep(self, order: Sequence[int]) -> None:
        """Drops the responses that are not in `order`, a `compaction`, and the prompts that then have none."""
        seats = [self._seats[index] for index in order]
        wanted = {prompt for prompt, _ in seats}
        prompts = compaction([prompt in wanted for prompt in range(len(self._lengths))])
        _move(self._responses, order, self._written)
        _move(self._prompts, prompts, max(self._lengths))
        new_index = {old: new for new, old in enumerate(prompts)}
        self._seats = [(new_index[prompt], number) for prompt, number in seats]
        self._lengths = [self._lengths[prompt] for prompt in prompts]
        self._index_seats()

    def _index_seats(self) -> None:
        places = [prompt * self._width + number for prompt, number in self._seats]
        occupants = [0] * (len(self._lengths) * self._width)  # an empty seat computes a copy that is never read
        for response, place in enumerate(places):
            occupants[place] = response
        lengths = [self._lengths[prompt] for prompt, _ in self._seats]
        self._places, self._occupants, self._prompt_lengths = (
            send(torch.tensor(each), self._device) for each in (places, occupants, lengths)
        )
        self._masks = {}

    def _times_prompts(self, multiply: Product, rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        """Multiplies each response's (heads, rows, size) by its prompt's matrices, which are read only once."""
        seated: torch.Tensor = rows.index_select(0, self._occupants).unflatten(0, (-1, self._width)).transpose(1, 2)
        product: torch.Tensor = multiply(seated.flatten(2, 3), matrices).unflatten(2, (self._width, -1))
        return product.transpose(1, 2).flatten(0, 1).index_select(0, self._places)

    def _hidden_in_prompts(self, window: int | None) -> torch.Tensor:
        """Marks the padding, and the tokens that the window has passed."""
        passed = self._written - window if window else None
        if passed not in self._masks:
            positions = torch.arange(max(self._lengths), device=self._device)
            lengths = self._prompt_lengths.view(-1, 1, 1, 1)
            hidden = positions >= lengths
            self._masks = {key: mask for key, mask in self._masks.items() if key is None}
            self._masks[passed] = hidden if passed is None else hidden | (positions < lengths + passed)
        return self._masks[passed]


def _fp32_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiplies two (items, heads, rows, columns), and does not round the result to bf16.

    Training's kernels keep attention's logits in fp32, so rounded ones would sample from another policy.
    """
    if left.dtype == torch.float32 or left.is_cpu or not HAS_OUT_DTYPE:
        return left.float() @ right.float()
    # Only CUDA has this product. It reads the cache where it lies.
    product = torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32)
    return product.view(*left.shape[:-1], -1)


def _allocate(
    key: torch.Tensor, value: torch.Tensor, count: int, tokens: int, make: Callable[..., torch.Tensor]
) -> Layer:
    keys, values = (
        make((count, each.shape[1], tokens, each.shape[2]), dtype=each.dtype, device=each.device)
        for each in (key, value)
    )
    return keys, values


def _move(layers: Sequence[Layer], order: Sequence[int], tokens: int) -> None:
    for new, old in enumerate(order):
        if new != old:
            for stored in (each for layer in layers for each in layer):
                stored[new, :, :tokens] = stored[old, :, :tokens]
