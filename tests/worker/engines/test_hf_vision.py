"""Vision under the scheduler equals transformers' own `generate`, on the packed path and on the plain one."""

import pytest
import torch
import transformers
from PIL import Image

from inferq_shared.protocol.kinds import VISION
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.hf.packed import PackedEngine
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.prompts.prompt import PromptFormat
from pictures import data_url, image_part, saved, square
from subjects.hf import VISION_MODEL
from subjects.subject import load

TEXT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TEXT |= {"intermediate_size": 96, "vocab_size": 49280, "initializer_range": 0.2, "pad_token_id": 2}
TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TOWER |= {"image_size": 64, "patch_size": 16, "initializer_range": 0.2}


def idefics3(smol):
    smol.image_seq_len = 4
    smol.image_processor.size, smol.image_processor.max_image_size = {"longest_edge": 128}, {"longest_edge": 64}
    return smol, transformers.Idefics3Config(text_config=TEXT, vision_config=TOWER, image_token_id=smol.image_token_id)


def llava(smol):
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    options = {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, smol.tokenizer, chat_template=smol.chat_template, **options)
    return processor, transformers.LlavaConfig(
        text_config=TEXT, vision_config=TOWER, image_token_id=smol.image_token_id
    )


def gemma3(smol):
    marks = {"image_token": "<image>", "boi_token": "<row_1_col_1>", "eoi_token": "<row_1_col_2>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(VISION_MODEL, extra_special_tokens=marks)
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    template = smol.chat_template.replace("<image>", marks["boi_token"])
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)
    options = {"mm_tokens_per_image": 4, "image_token_index": tokenizer.image_token_id}
    return processor, transformers.Gemma3Config(text_config=TEXT, vision_config=TOWER, **options)


@pytest.mark.parametrize(("family", "packed"), [(idefics3, True), (llava, True), (gemma3, False)])
def test_several_images_and_turns_give_the_text_of_generate(tmp_path, family, packed):
    processor, config = family(transformers.AutoProcessor.from_pretrained(VISION_MODEL))
    torch.manual_seed(0)
    reference = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in reference.named_parameters():
        if "mm_input_projection" in name:
            torch.nn.init.normal_(weight)
    reference.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model = load(tmp_path, device="cpu")
    assert isinstance(model.engine, PackedEngine) == packed
    encoded = []
    encode = model.vision._encode
    model.vision._encode = lambda tile: encoded.append(tile.picture.key) or encode(tile)

    red, blue = square("red"), square("blue").resize((200, 90), Image.NEAREST)
    scheduler, expected, sequences = Scheduler(model.engine, step_tokens=7), [], []
    for question, images in [("What", [red]), ("Why", [red]), ("What", [blue]), ("Which", [blue, red])]:
        parts = [image_part(data_url(saved(image)), "high") for image in images]
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "See"}]} for part in parts]
        messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": question}]
        request = VISION.parse({"messages": messages, "temperature": 0, "max_tokens": 8, "ignore_eos": True})
        (prompt,) = PromptFormat(model, ModelSettings(source="none")).prompts(request)
        sequences.append(Sequence(model, request, prompt.tokens, tiles=prompt.tiles))
        scheduler.add(sequences[-1])
        for message in messages[: len(images)]:
            message["content"][0] = {"type": "image"}
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
        expected.append(reference.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=None)[0].tolist())
    while scheduler.busy:
        scheduler.step()
    assert [[config.image_token_id if token < 0 else token for token in s.tokens] for s in sequences] == expected
    assert len(encoded) == (2 if packed else 0)
