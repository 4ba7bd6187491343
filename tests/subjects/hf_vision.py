"""Small vision models of the real architectures and processors, with random weights and SmolVLM's tokenizer."""

import json

import torch
import transformers

from inferq_worker.engines.hf.processor import for_pictures
from subjects.subject import in_type

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TEXT |= {"intermediate_size": 96, "vocab_size": 49280, "initializer_range": 0.2, "pad_token_id": 2}
TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TOWER |= {"image_size": 64, "patch_size": 16, "initializer_range": 0.2}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
# Its last two layers read the first two's keys and values.
GEMMA_4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
GEMMA_4 |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 30.0}
GEMMA_4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 49280, "initializer_range": 0.1}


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
    text = TEXT | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, transformers.Gemma3Config(text_config=text, vision_config=TOWER, **options)


def renamed(smol, written="<image>", **marks):
    """SmolVLM's tokenizer with another family's names for its tokens, and a template that writes this for an image."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(VISION_MODEL, extra_special_tokens=marks)
    return {"tokenizer": tokenizer, "chat_template": smol.chat_template.replace("<image>", written)}


def without_video(name, **parts):
    stock, unused = for_pictures(name)
    return stock(**parts, **unused)


def qwen(smol, model_type, name, text, tower):
    parts = renamed(smol, "<row_1_col_1><image><row_1_col_2>", image_token="<image>", video_token="<row_1_col_3>")
    images = transformers.Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 4096, "longest_edge": 16384})
    tokens = {"image": "<image>", "video": "<row_1_col_3>", "vision_start": "<row_1_col_1>"}
    ids = {f"{name}_token_id": smol.tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    tower |= {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}
    tower |= {"patch_size": 16, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT | text | {"rope_parameters": rope}, vision_config=tower, **ids
    )
    return without_video(name, image_processor=images, **parts), config


def qwen2_5_vl(smol):
    return qwen(smol, "qwen2_5_vl", "Qwen2_5_VLProcessor", {}, {"fullatt_block_indexes": [1], "window_size": 64})


def qwen3_vl(smol):
    tower = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    return qwen(smol, "qwen3_vl", "Qwen3VLProcessor", {"num_hidden_layers": 3}, tower)


def qwen3_5(smol):
    return qwen(smol, "qwen3_5", "Qwen3VLProcessor", DELTA_NET, {"num_position_embeddings": 16})


def gemma4(smol):
    marks = dict(zip(("boi", "eoi", "boa", "eoa", "audio"), (f"<row_1_col_{n}>" for n in range(1, 6)), strict=True))
    parts = renamed(smol, image_token="<image>", **{f"{name}_token": token for name, token in marks.items()})
    images = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)
    text = TEXT | GEMMA_4 | {"use_bidirectional_attention": "vision"}
    tower = {name: value for name, value in TOWER.items() if name != "image_size"}
    tower |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}
    config = transformers.Gemma4Config(text_config=text, vision_config=tower, image_token_id=smol.image_token_id)
    return without_video("Gemma4Processor", image_processor=images, **parts), config


def mistral3(smol):
    marks = {"image_token": "<image>", "image_break_token": "<row_1_col_1>", "image_end_token": "<row_1_col_2>"}
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 128}, patch_size=16)
    made = without_video("PixtralProcessor", image_processor=images, spatial_merge_size=2, **marks, **renamed(smol))
    config = transformers.Mistral3Config(
        text_config=TEXT | {"model_type": "ministral3"},
        vision_config=TOWER | {"image_size": 128, "head_dim": 16},
        image_token_index=smol.image_token_id,
    )
    return made, config


def save_family(folder, family):
    """Returns the processor, and the model in 32 bits."""
    made, config = family(transformers.AutoProcessor.from_pretrained(VISION_MODEL))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:
            torch.nn.init.normal_(weight)
    in_type(model, torch.bfloat16).save_pretrained(folder)
    # The processor cannot save its stand-ins for video and sound.
    made.tokenizer.save_pretrained(folder)
    made.image_processor.save_pretrained(folder)
    plain = {name: value for name, value in vars(made).items() if name in made.__init__.__code__.co_varnames}
    own = plain.keys() - {"chat_template", *made.get_attributes()}
    plain = {name: plain[name] for name in own}
    (folder / "processor_config.json").write_text(json.dumps(plain | {"processor_class": type(made).__name__}))
    (folder / "chat_template.jinja").write_text(made.chat_template)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    return made, load(folder, dtype="float32", attn_implementation="eager")
