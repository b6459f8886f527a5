"""A saved model: `config.json`, and all tensors as safetensors."""

from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from pyg_sage_ext.io.atomic import PathLike
from pyg_sage_ext.io.storage.manifest import Manifest, StorageFormat

MODEL_FORMAT = StorageFormat("saved model", "config.json", 2, ("weights.safetensors",))


def write_model(manifest: Manifest, model: Any) -> None:
    """Write the task name, settings, metadata and weights of a Lightning module of this package."""
    metadata = model.get_metadata()
    schema, arrays = metadata["schema"] or (None, {})
    manifest.settings.update(metadata, schema=schema)
    manifest.settings.update(model=model.task_name, settings=model.settings)
    tensors = model.state_dict() | {f"schema/{name}": array for name, array in arrays.items()}
    tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
    manifest.add_file("weights.safetensors").write_bytes(safetensors.torch.save(tensors))


def read_model(directory: PathLike, module_classes: Mapping[str, Any]) -> Any:
    """Return the model that `write_model` wrote, given the module class of each task name."""
    with MODEL_FORMAT.open_reader(directory) as manifest:
        settings = manifest.settings
        tensors = safetensors.torch.load(manifest.files["weights.safetensors"].read_bytes())
        names = [name for name in tensors if name.startswith("schema/")]
        arrays = {name.removeprefix("schema/"): tensors.pop(name) for name in names}
        with torch.random.fork_rng(devices=[]):
            model = module_classes[settings["model"]](**settings["settings"])
        model.to(tensors[next(model.named_parameters())[0]].dtype).load_state_dict(tensors)
        schema = settings["schema"] and (settings["schema"], arrays)
        model.set_metadata(settings | {"schema": schema})
    return model.eval()
