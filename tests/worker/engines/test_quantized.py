"""Quantised checkpoints give the logits of the weights that they stand for."""

import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inferq_shared.errors import InferqError
from inferq_worker.engines.base import Feed
from inferq_worker.engines.hf.packed import PackedEngine
from inferq_worker.engines.packed.linear import PackedLinear, can_pack
from subjects import checkpoints
from subjects.checkpoints import TOKENS, distance, edit_json, logits_of, quantize, read, save_model, with_transformers
from subjects.subject import load

# Rounding every weight to bfloat16 moves these models' logits by less, and any misreading by far more.
ROUNDING = 2e-2
INT4 = {"num_bits": 4, "strategy": "group", "group_size": checkpoints.GROUP}
packed = partial(checkpoints.compressed_tensors, "pack-quantized")
# transformers reads these itself.
NATIVE = {
    "fp8-blocks": checkpoints.fp8,
    "fp8-one-scale": partial(checkpoints.fp8, None),
    "compressed-int4": partial(packed, **INT4),
    "compressed-int4-zero-points": partial(packed, symmetric=False, **INT4),
    "compressed-int8": partial(checkpoints.compressed_tensors, "int-quantized", strategy="channel"),
    "compressed-fp8": partial(checkpoints.compressed_tensors, "float-quantized", type="float", strategy="channel"),
}
FORMATS = NATIVE | {
    "fp8-partial-blocks": partial(checkpoints.fp8, (48, 40)),
    "fp8-weight-scale": partial(checkpoints.fp8, None, "weight_scale"),
    "awq": checkpoints.awq,
    "gptq": checkpoints.gptq,
    "gptq-reordered": partial(checkpoints.gptq, reordered=True),
    "gptq-v2": partial(checkpoints.gptq, layout="gptq_v2"),
    **{f"gptq-{bits}-bits": partial(checkpoints.gptq, bits) for bits in (2, 3, 8)},
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_read_exactly_in_attention_and_in_experts(tmp_path, name):
    meant = quantize(save_model(tmp_path, "qwen3_moe"), *FORMATS[name]())
    assert distance(read(tmp_path, pack=False), meant) < 1e-5


@pytest.mark.parametrize("name", [*NATIVE, "mxfp4"])
def test_the_logits_are_those_that_transformers_reads_from_the_same_files(tmp_path, name):
    config, encode = NATIVE.get(name, checkpoints.mxfp4)()
    quantize(save_model(tmp_path, "gpt_oss" if name == "mxfp4" else "llama"), config, encode)
    exact, sixteen_bits = read(tmp_path, pack=False), read(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config | {"dequantize": True})
    reference = with_transformers(tmp_path)
    assert distance(exact, reference) < 1e-5
    assert distance(sixteen_bits, reference) < ROUNDING


def test_awq_is_read_as_compressed_tensors_converts_it(tmp_path):
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    quantize(save_model(tmp_path), *checkpoints.awq())
    model, converter = read(tmp_path, pack=False), AutoAWQConverter(group_size=checkpoints.GROUP)
    converted = converter.process({k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()})
    save_file(converted, tmp_path / "model.safetensors")
    config = converter.update_config(None).model_dump(mode="json")
    edit_json(tmp_path / "config.json", quantization_config=config | {"dequantize": True})
    # That library multiplies in the scales' 16 bits.
    assert distance(model, with_transformers(tmp_path)) < 2e-3


@pytest.mark.parametrize(
    "options",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["nf4", "int8"],
)
def test_bitsandbytes_files_are_read_as_transformers_dequantises_them(tmp_path, options):
    config = transformers.BitsAndBytesConfig(**options)
    folder = save_model(tmp_path / "plain")
    with_transformers(folder, quantization_config=config, device_map="cpu").save_pretrained(tmp_path / "small")
    reference = with_transformers(tmp_path / "small", device_map="cpu").dequantize()
    assert distance(read(tmp_path / "small"), reference) < 1e-4


def test_each_layer_gets_its_own_scheme(tmp_path):
    (config, narrow), (other, wide) = packed(**INT4), packed(num_bits=8, strategy="channel")
    config["config_groups"]["group_1"] = other["config_groups"]["group_0"] | {"targets": ["re:.*down_proj$"]}
    meant = quantize(save_model(tmp_path), config, lambda weight: (wide if weight.shape[1] == 96 else narrow)(weight))
    assert distance(read(tmp_path, pack=False), meant) < 1e-5


def test_a_quantised_model_takes_the_fast_path(tmp_path):
    meant = quantize(save_model(tmp_path, dtype=torch.float16), *checkpoints.gptq())
    engine, expected = load(tmp_path, device="cpu").engine, logits_of(meant)[-1]
    assert isinstance(engine, PackedEngine)
    actual = torch.from_numpy(engine.feed([Feed(0, 0, TOKENS[0].tolist(), 1)])[0])
    assert (actual - expected).norm() / expected.norm() < 2e-3
    assert isinstance(read(tmp_path).model.layers[0].mlp.down_proj, PackedLinear) == can_pack(torch.ones(1).half())


ROTATION = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quantization_config": {"quant_method": "exl2"}}, "exl2"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "GEMM"),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "gptq_v2"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "transform_config": ROTATION}}, "rotates"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": 1}}, "config_groups"),
    ],
)
def test_a_format_that_cannot_be_read_is_sent_to_llama_cpp(tmp_path, config, reason):
    edit_json(save_model(tmp_path) / "config.json", **config)
    with pytest.raises(InferqError, match=f"^The model is quantised with .*{reason}.* the llama-cpp engine.$"):
        read(tmp_path)


@pytest.mark.parametrize(("method", "extra"), [("bitsandbytes", "4bit"), ("compressed-tensors", "compressed-tensors")])
def test_a_missing_library_is_named_by_its_extra(tmp_path, monkeypatch, method, extra):
    edit_json(save_model(tmp_path) / "config.json", quantization_config={"quant_method": method})
    package = method.replace("-", "_")
    for module in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InferqError, match=rf"pip install '\.\[{extra}\]'$"):
        read(tmp_path)


@pytest.mark.parametrize(("scale_name", "stated"), [("weight_scale", False), ("unheard_of", True)])
def test_scales_that_would_be_dropped_stop_the_load(tmp_path, scale_name, stated):
    config, encode = checkpoints.fp8(None, scale_name)
    quantize(save_model(tmp_path), config if stated else None, encode)
    with pytest.raises(InferqError, match=r"it has .*_proj\.weight|has .*weight_scale, but no configuration"):
        read(tmp_path)
