"""How this stack's multimodal families take images. It is apart from their layers, so that it needs no torch."""

import numpy
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size
from transformers.models.idefics3.processing_idefics3 import get_image_prompt_string

from trainer.encoding.image_inputs import VisionFamily
from trainer.encoding.llava import LlavaImageInputs
from trainer.encoding.tiles import TiledImageInputs


class Idefics3ImageInputs(TiledImageInputs):
    def resized(self, width: int, height: int, longest_edge: int) -> tuple[int, int]:
        shape_only = numpy.broadcast_to(0, (height, width, 3))
        size: tuple[int, int] = get_resize_output_image_size(shape_only, longest_edge, "channels_last")
        return size

    def placeholder(self, width: int, height: int) -> str:
        processor = self.processor
        text: str = get_image_prompt_string(
            *self.tile_grid(width, height),
            processor.image_seq_len,
            fake_token_around_image=str(processor.fake_image_token),
            image_token=self.token,
            global_img_token=processor.global_image_tag,
        )
        return text


FAMILIES = {
    "idefics3": VisionFamily(image_inputs=Idefics3ImageInputs),
    "llava": VisionFamily(image_inputs=LlavaImageInputs, ends_with_eos=True),
}
