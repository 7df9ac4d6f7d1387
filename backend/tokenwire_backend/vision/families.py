"""The multimodal model types whose images are read, and the little in which their processors differ."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from PIL.Image import Image


class ImageProcessor(ABC):
    placeholder: str
    """What the chat template writes for an image."""
    tensor_names: ClassVar[tuple[str, ...]]
    """The processor's outputs that the tower takes."""

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        """`config` is transformers' own, and `settings` replace those of preprocessor_config.json."""
        from transformers import AutoTokenizer
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        # The Pillow backend needs no torchvision, and gives the same pixels wherever that is installed.
        self._pixels = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False, **settings)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.unused_settings = [name for name in settings if name not in self._pixels.valid_kwargs.__annotations__]

    def tensors(self, image: Image) -> dict[str, Any]:
        outputs = self._pixels(images=[image], return_tensors="pt")
        return {name: outputs[name] for name in self.tensor_names if name in outputs}

    @abstractmethod
    def text(self, image: Image) -> str:
        """What replaces the placeholder. It depends only on the image's size."""

    def grid(self, tensors: dict[str, Any]) -> tuple[int, int] | None:
        return None


class _TextByProcessor(ImageProcessor):
    _processor: Any

    def text(self, image: Image) -> str:
        [token_ids] = self._processor(text=[self.placeholder], images=[[image]], add_special_tokens=False)["input_ids"]
        return str(self._tokenizer.backend_tokenizer.decode(list(token_ids), skip_special_tokens=False))


class Idefics3(_TextByProcessor):
    tensor_names = ("pixel_values", "pixel_attention_mask")

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        from transformers import Idefics3Processor

        super().__init__(folder, config, settings)
        side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        self._processor = Idefics3Processor(self._pixels, self._tokenizer, image_seq_len=side**2)
        self.placeholder = self._processor.image_token


class Gemma3(_TextByProcessor):
    tensor_names = ("pixel_values",)

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        from transformers import Gemma3Processor

        super().__init__(folder, config, settings)
        self._processor = Gemma3Processor(self._pixels, self._tokenizer, image_seq_length=config.mm_tokens_per_image)
        self.placeholder = self._processor.boi_token


class Qwen(ImageProcessor):
    """Its whole processor cannot be built without torchvision, which only its videos need."""

    tensor_names = ("pixel_values", "image_grid_thw")

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        super().__init__(folder, config, settings)
        self.placeholder = self._tokenizer.convert_ids_to_tokens(config.image_token_id)

    def text(self, image: Image) -> str:
        rows, columns = self.grid(self.tensors(image))
        return self.placeholder * rows * columns

    def grid(self, tensors: dict[str, Any]) -> tuple[int, int]:
        _, rows, columns = tensors["image_grid_thw"][0].tolist()
        return rows // self._pixels.merge_size, columns // self._pixels.merge_size


FAMILIES: dict[str, type[ImageProcessor]] = {
    "idefics3": Idefics3,
    "gemma3": Gemma3,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
}
