"""Proves an export: loaded with plain transformers or peft, it must give the trained model's outputs on the probe rows.

The loaded model stays in host memory, and goes through the device one layer at a time, in fp32.

Reference: files > Exported models > How an export is proved

Before a GPU is taken, the config, generation settings, tokenizer and template are written as the export will write
them, and read back. A fault there stops the run with exit 2.

After training, each of `model/`, `best-model/` and `adapter/` is loaded with plain transformers or peft, and compared
with the model in memory:

- The config must read back with the same settings.
- The weights must all load, and be equal in a sample of each.
- Three probe rows, one with an image if the model takes them, must have the same tokens.
- A scorer's scores of those rows, or a policy's log-probabilities, must be within 0.2% of their scale in fp32 and 20%
  in bf16, or else within four times what rounding changes in the plain model.

The loaded model stays in host memory, and passes through the GPU one layer at a time. If a model fails, the run exits 1
and leaves the files in `unproved-model/`. If only the adapter fails, as peft misreads those of a few types with
experts, the run says so and has no `adapter/`.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from core.architectures.scorer_layouts import HEAD_FILE
from trainer.batching.packing import pack_rows
from trainer.models.backbones.submodules import layers_of
from trainer.models.networks import Model, Network, Policy
from trainer.models.pretrained import Pretrained
from trainer.models.probe_inputs import ExportDiffers, ProbeRow, plain_inputs, probe_rows
from trainer.models.probes import BF16_TOLERANCE, FP32_TOLERANCE, evaluating
from trainer.models.stacks.base import LOCAL_ONLY
from trainer.models.stacks.current import STACK
from trainer.models.weights import Weights, forget_pages

CPU = torch.device("cpu")
SAMPLED_ELEMENTS = 4096
ROUNDINGS_ALLOWED = 4
"""Past the tolerance, an error may still be this many times what another precision changes in the plain model."""


def samples_of(weights: Weights) -> Weights:
    """Returns a little of each weight, by which to know it again once the rest is freed."""
    samples = {}
    for name, each in weights.items():
        samples[name] = each.flatten()[:: each.numel() // SAMPLED_ELEMENTS | 1].to(torch.float64, copy=True)
        forget_pages([each])
    return samples


@contextmanager
def _as_its_user() -> Iterator[None]:
    try:
        yield
    except (ExportDiffers, MemoryError):
        raise
    except Exception as error:  # a model's own code can raise anything
        raise ExportDiffers(f"it fails with {error!r}.", cause="does_not_run") from error


@dataclass(frozen=True)
class ExportProof:
    pretrained: Pretrained
    model: Model[Network]
    device: torch.device

    @cached_property
    def rows(self) -> list[ProbeRow]:
        return probe_rows(self.pretrained, self._is_policy)

    @cached_property
    def expected(self) -> torch.Tensor:
        """A scorer's scores, or a policy's log-probability of each token after the images."""
        outputs = []
        for row in self.rows:
            tokens, pixels = row.tokens(self.pretrained.chat), self.pretrained.pixels(row.images)
            targets = [[(self._first_predicted(tokens), len(tokens))]] if self._is_policy else []
            pack = pack_rows([[tokens]], self.pretrained.chat.image_token_id, [pixels], targets)
            with evaluating(self.model.network) as network:
                found = network(pack.to(self.device))
            outputs += (found.token_log_probs if self._is_policy else found.scores).tolist()
        return torch.tensor(outputs, dtype=torch.float64)

    @_as_its_user()
    def check_model(self, folder: Path, samples: Weights) -> None:
        if self.pretrained.is_multimodal:
            model_class = type(self.model.module)
        elif self._is_policy or self.model.has_separate_head:
            model_class = transformers.AutoModelForCausalLM
        else:
            model_class = transformers.AutoModelForSequenceClassification
        options = {STACK.dtype_option: "auto", "device_map": {"": CPU}, **LOCAL_ONLY}
        plain = model_class.from_pretrained(folder, **options)
        _check_weights(plain.state_dict(), samples)
        self._check_outputs(plain, folder)

    @_as_its_user()
    def check_adapter(self, folder: Path, base: Weights, samples: Weights) -> None:
        """`base` stands for the base model's files, which may have changed since they were read."""
        from peft import PeftModel, get_peft_model_state_dict  # peft takes a second to import

        module = self.model.module
        trained = {name for name, each in module.named_parameters() if each.requires_grad}
        base = {name: torch.zeros_like(each) if name in trained else each for name, each in base.items()}
        options = STACK.loading_options(config := copy.deepcopy(module.config), module.dtype)
        if hasattr(module, "score"):  # as in the adapter's card. The base's pad token may also end a turn
            config.pad_token_id = config.get_text_config().pad_token_id = None
        plain = type(module).from_pretrained(None, state_dict=base, device_map={"": CPU}, **options)
        plain = PeftModel.from_pretrained(plain, folder, torch_device="cpu")
        _check_weights(get_peft_model_state_dict(plain, save_embedding_layers=False), samples)
        self._check_outputs(plain.get_base_model(), folder)

    @property
    def _is_policy(self) -> bool:
        return isinstance(self.model.network, Policy)

    def _first_predicted(self, tokens: list[int]) -> int:
        return 1 + max((at for at, each in enumerate(tokens) if each == self.pretrained.chat.image_token_id), default=0)

    def _check_outputs(self, plain: Any, folder: Path) -> None:
        inputs, expected = plain_inputs(self.pretrained, folder, self.rows, "pt"), self.expected
        plain.config.get_text_config().use_cache = False
        is_fp32 = self.model.module.dtype == torch.float32
        found = self._precise_outputs(plain, folder, inputs)
        scale = max(1.0, _size(expected - expected.mean()) if self._is_policy else _size(expected))
        error = _size(found - expected)
        if not self.rows or error <= scale * (FP32_TOLERANCE if is_fp32 else BF16_TOLERANCE):
            return
        with suppress(RuntimeError):  # experts have no kernel in fp64
            rounded = self._outputs(plain, folder, inputs, CPU, torch.float64 if is_fp32 else torch.bfloat16)
            if error <= ROUNDINGS_ALLOWED * _size(found - rounded):
                return
        what = "log-probabilities" if self._is_policy else "scores"
        raise ExportDiffers(
            f"its {what} of the probe rows differ from the trained model's by {error:.3g}.", cause="other_outputs"
        )

    def _precise_outputs(self, plain: Any, folder: Path, inputs: list[dict[str, Any]]) -> torch.Tensor:
        for device in dict.fromkeys((self.device, CPU)):
            # The device may have no room or no kernel, or the model may look into a layer that is not running.
            with suppress(RuntimeError):
                return self._outputs(plain, folder, inputs, device, torch.float32)
        return self._outputs(plain, folder, inputs, CPU, None)

    def _outputs(
        self, plain: Any, folder: Path, inputs: list[dict[str, Any]], device: torch.device, dtype: torch.dtype | None
    ) -> torch.Tensor:
        outputs: list[float] = []
        head = load_file(folder / HEAD_FILE) if (folder / HEAD_FILE).exists() else {}
        bias = head["bias"].item() if "bias" in head else 0.0
        with evaluating(plain), _layer_by_layer(plain, device, dtype):
            for arguments in inputs:
                arguments = {
                    name: each.to(device, plain.dtype if each.is_floating_point() else None)
                    for name, each in arguments.items()
                }
                result = plain(**arguments, output_hidden_states=self.model.has_separate_head)
                if self._is_policy:
                    tokens = arguments["input_ids"][0]
                    start = self._first_predicted(tokens.tolist())
                    log_probs = result.logits[0, start - 1 : -1].double().log_softmax(-1)
                    outputs += log_probs.gather(1, tokens[start:, None])[:, 0].tolist()
                elif self.model.has_separate_head:
                    last = result.hidden_states[-1][0, -1]
                    outputs.append((head["weight"].double() @ last.to(CPU, torch.float64)).item() + bias)
                else:
                    outputs.append(result.logits.item() + bias)
        return torch.tensor(outputs, dtype=torch.float64)


def _size(values: torch.Tensor) -> float:
    return values.square().mean().sqrt().item()


def _check_weights(loaded: Weights, samples: Weights) -> None:
    found = samples_of(loaded)
    for name in sorted(found.keys() | samples.keys()):
        if not (name in found and name in samples and found[name].nan_to_num().equal(samples[name].nan_to_num())):
            raise ExportDiffers(f"it does not load the weight {name} as that was saved.", cause="other_weights")


@contextmanager
def _layer_by_layer(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Meanwhile, each of the model's layers is on the device only while it runs. The rest of it is there throughout."""
    layers = layers_of(module)
    for layer in layers:
        vars(layer)["forward"] = _placed(_tensors(layer), device, dtype)(layer.forward)
    try:
        with _placed(_tensors(module) - _tensors(layers), device, dtype):
            yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _tensors(module: nn.Module) -> set[torch.Tensor]:
    return {*module.parameters(), *module.buffers()}


@contextmanager
def _placed(tensors: Iterable[torch.Tensor], device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    originals = {each: each.data for each in tensors}
    try:
        for tensor, data in originals.items():
            is_cast = data.dtype == torch.bfloat16 or (isinstance(tensor, nn.Parameter) and data.is_floating_point())
            tensor.data = data.to(device).to(dtype=dtype if is_cast else None)  # in one step, the host would cast it
        yield
    finally:
        for tensor, data in originals.items():
            tensor.data = data
        forget_pages(originals.values())
