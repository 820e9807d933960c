"""A loaded model owns its weights, and getting there does not hold them twice."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from trainer.models.factory import CPU, FromPretrained
from trainer.models.pretrained import open_pretrained
from trainer.models.weights import copy_out_of_files


@pytest.mark.parametrize(
    ("family", "role", "settings"),
    [
        ("llava", "scorer", []),
        ("llama", "policy", ["lora.rank=2", "lora.alpha=4"]),
        ("gpt_neox", "scorer", ["pickled"]),
    ],
)
def test_overwriting_the_files_changes_no_weight(models, tmp_path, family, role, settings):
    folder = shutil.copytree(models(family), tmp_path / "base")
    weights = folder / "model.safetensors"
    if settings == ["pickled"]:
        torch.save(load_file(weights), folder / "pytorch_model.bin")
        weights.unlink()
        weights, settings = folder / "pytorch_model.bin", []
    recipe = override_recipe(Recipe(), ["train.precision=fp32", *settings])
    model = getattr(FromPretrained(open_pretrained(folder, recipe.model), recipe, CPU), role)()
    before = {name: tensor.clone() for name, tensor in model.module.state_dict().items()}
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    torch.testing.assert_close(dict(model.module.state_dict()), before, atol=0, rtol=0)


def resident_peak():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def test_the_copy_keeps_values_alignment_and_ties_and_never_holds_the_model_twice(tmp_path):
    save_file({f"w{index}": torch.full((2**20 + 2,), float(index)) for index in range(32)}, tmp_path / "weights")
    size, module = (tmp_path / "weights").stat().st_size, torch.nn.Module()
    for name, tensor in load_file(tmp_path / "weights").items():
        module.register_buffer(name, tensor.detach())
    module.register_buffer("view", module.w3[2:].detach())
    del tensor
    alignments = [tensor.data_ptr() % 64 for tensor in module.buffers()]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_peak()
    copy_out_of_files(module)
    assert resident_peak() - before < 1.25 * size
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert [tensor.data_ptr() % 64 for tensor in module.buffers()] == alignments and len({*alignments}) > 1
    assert module.view.data_ptr() == module.w3[2:].data_ptr()
    assert all((getattr(module, f"w{index}") == index).all() for index in range(32))
