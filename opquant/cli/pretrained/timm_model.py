"""A model of timm."""

from typing import Any

from opquant.cli.pretrained.base import IMAGES, Batch, Choice, Pretrained, library, require_no_tower, unknown

HUB, LOCAL = "hf-hub:", "local-dir:"  # timm's prefixes for the place of a model


class Timm(Pretrained):
    """The model that timm loads for `source`. `settings` are those of its preprocessing, and `card` is its config."""

    def __init__(self, name: str, source: str, choice: Choice) -> None:
        timm = library("timm")
        require_no_tower(name, choice)
        try:
            model = timm.create_model(source, pretrained=True)
        except Exception as error:  # timm raises all kinds
            raise unknown(name, error) from error
        self.card: dict[str, Any] = model.pretrained_cfg
        super().__init__(name if "/" in name else self.card.get("hf_hub_id") or name, model, [IMAGES])
        self.settings: dict[str, Any] = timm.data.resolve_model_data_config(model)
        self._transform = timm.data.create_transform(**self.settings)

    def from_image(self, image: Any) -> Batch:
        is_grey = self.settings["input_size"][0] == 1
        return {self.input_names[0]: self._transform(image.convert("L") if is_grey else image)[None]}
