"""A timm backbone, and its published weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cnn_lab.network.foreign import Foreign
from cnn_lab.network.layers import Shape
from cnn_lab.settings import blocks as spec
from cnn_lab.system.errors import suggest

WEIGHTS_FILE = "model.safetensors"
# Batch norm makes a network forgive large steps. A transformer forgets what it knew.
LR_SCALE_WITH_BATCH_NORM, LR_SCALE_WITHOUT = 0.15, 0.003
FINETUNE_RATE = 0.007  # Adam's, which those scales suit


class _NoRandomWeights(TorchFunctionMode):
    """Drawing weights that are about to be replaced takes most of the time to build a backbone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_", "erfinv_")):
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        return func(*args, **kwargs)


class Pretrained(Foreign):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: spec.Pretrained, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.settings = settings
        with _NoRandomWeights():
            backbone = self._create(pretrained=False)  # stored runs open without the hub
        normed = any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
        scale = LR_SCALE_WITH_BATCH_NORM if normed else LR_SCALE_WITHOUT
        self.usual_rate = scale * FINETUNE_RATE
        if settings.lr_scale == "auto":
            self.lr_scale = scale
        self.published = backbone.pretrained_cfg
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.published[key]).view(3, 1, 1))
        self.adopt(backbone.to(memory_format=torch.channels_last))

    def initialise(self) -> None:
        if (given := self.settings.weights) or self.settings.download:
            file = self._local_copy(given) if given else self._download()
            overlay = {"file": str(file), "custom_load": file.suffix == ".npz"} if file else {}
            with _NoRandomWeights():
                source = self._create(pretrained=True, pretrained_cfg_overlay=overlay)
        else:
            source = self._create(pretrained=False)
        self.module.load_state_dict(source.state_dict())

    def standardise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.standardise(x))

    def _create(self, **options: Any) -> Any:
        import timm  # only a model with a backbone waits for it

        name = self.settings.model
        if not timm.is_model(name):
            raise self.refuse(f"timm has no model {name}. {suggest(name, timm.list_models())}")
        try:
            # Transformers are built for one size, and timm resamples their position embeddings.
            if getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
                options["img_size"] = self.in_shape[1:]
            return timm.create_model(name, num_classes=0, **options)
        except Exception as error:
            cause = str(error).strip()[:300]
            if not options["pretrained"]:
                raise self.refuse(f"cannot build {name}: {cause}") from error
            source = options["pretrained_cfg_overlay"].get("file", "the web")
            problem = f"cannot load the weights of {name} from {source}: {cause}"
            raise self.refuse(f"{problem}\n{self._by_hand()}") from error

    def _local_copy(self, given: Path) -> Path:
        file = given / WEIGHTS_FILE if given.is_dir() else given
        if not file.is_file():
            raise self.refuse(f"{file} does not exist. {self._by_hand()}")
        return file

    def _download(self) -> Path | None:
        """The hub's file, which is fetched once. None leaves an unusual source to timm."""
        import huggingface_hub as hub

        repository = self.published.get("hf_hub_id")
        if not repository or self.published.get("hf_hub_filename"):
            return None
        # Asking the hub for a newer file would make every run wait for the network.
        if isinstance(kept := hub.try_to_load_from_cache(repository, WEIGHTS_FILE), str):
            return Path(kept)
        try:
            return Path(hub.hf_hub_download(repository, WEIGHTS_FILE))
        except Exception as error:
            cause = str(error).strip().partition(". ")[0].partition("\n")[0]
            raise self.refuse(
                f"cannot download {self.settings.model}: {cause}.\n{self._by_hand()}"
            ) from error

    def _by_hand(self) -> str:
        repository = self.published.get("hf_hub_id") or f"timm/{self.settings.model}"
        return (
            f"Fetch https://huggingface.co/{repository}/resolve/main/{WEIGHTS_FILE} on any "
            f"machine, and add model.blocks.{self.name}.weights=FILE."
        )
