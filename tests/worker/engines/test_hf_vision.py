"""Vision under the scheduler equals transformers' own `generate`, on the packed path and on the plain one."""

import pytest
from PIL import Image

from inferq_shared.protocol.kinds import VISION
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.hf.survey import Survey
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.prompts.prompt import PromptFormat
from pictures import data_url, image_part, saved, square
from subjects.hf_vision import gemma3, gemma4, idefics3, llava, mistral3, qwen2_5_vl, qwen3_5, qwen3_vl, save_family
from subjects.subject import load

FAMILIES = [idefics3, llava, gemma3, gemma4, mistral3, qwen2_5_vl, qwen3_vl, qwen3_5]


@pytest.mark.parametrize(("family", "packed"), [*((family, True) for family in FAMILIES), (qwen2_5_vl, False)])
def test_several_images_and_turns_give_the_text_of_generate(tmp_path, monkeypatch, family, packed):
    processor, reference = save_family(tmp_path, family)
    config = reference.config
    if not packed:
        monkeypatch.delattr(Survey, "attention_calls")
    model = load(tmp_path, device="cpu")
    assert model.engine.path.startswith("batched" if packed else "takes turns")
    encoded = []
    encode = model.vision._encode
    model.vision._encode = lambda tile: encoded.append(tile.picture.key) or encode(tile)

    red, blue = square("red"), square("blue").resize((200, 90), Image.NEAREST)
    scheduler, expected, sequences = Scheduler(model.engine, step_tokens=7), [], []
    for question, images in [("What", [red]), ("Why", [red]), ("How", [red]), ("What", [blue]), ("Which", [blue, red])]:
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
    assert any(sequence.cached_tokens for sequence in sequences) == packed
