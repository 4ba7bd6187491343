"""Tiny transformers checkpoints, and their quantised forms as each method lays them out on disk."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from inferq_shared.settings import ModelSettings
from inferq_worker.engines.hf.checkpoint import Checkpoint

TOKENS = torch.randint(3, 250, (1, 12), generator=torch.Generator().manual_seed(0))
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
GROUP = 32
DESIGNS = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 64},
}


def save_tokenizer(folder, template=TEMPLATE, added=()):
    """A token for each byte, which loads far sooner than a real vocabulary."""
    vocabulary = {piece: token for token, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.save_pretrained(folder)


def save_model(folder, model_type="llama", dtype=torch.bfloat16, shard="1GB", **options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, **DESIGNS.get(model_type, {})}
    tokens = {"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **tokens, **options})
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read(source, pack=True, **settings):
    return Checkpoint(ModelSettings(source=str(source), device="cpu", **settings)).read(pack=pack)


def with_transformers(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": "float32", **options})


@torch.inference_mode()
def logits_of(model):
    return model(TOKENS, use_cache=False).logits[0].float()


def distance(model, reference):
    expected = logits_of(reference)
    return float((logits_of(model) - expected).norm() / expected.norm())


def quantize(folder, config, encode):
    """Rewrite a checkpoint. `encode` gives a projection's tensors by their suffixes, and the matrix that they mean.

    Returns the model that the new files stand for.
    """
    stored, meant = {}, load_file(folder / "model.safetensors")
    for name, weight in list(meant.items()):
        if layer := re.fullmatch(r"(.*_proj)(\.weight)?", name):
            parts, meant[name] = encode(weight.float())
            stored |= {layer[1] + suffix: part.contiguous() for suffix, part in parts.items()}
        else:
            stored[name] = weight.clone()
    plain = transformers.AutoConfig.from_pretrained(folder)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(plain)]
    model = model_class.from_pretrained(None, config=plain, state_dict=meant, dtype="float32")
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config)
    return model


def fp8(block=(32, 32), scale_name="weight_scale_inv"):
    """With no `block`, a matrix has one scale."""

    def encode(weight):
        height, width = block or weight.shape
        bands = [band.split(width, 1) for band in weight.split(height)]
        # Scales that differ widely show a block that is given its neighbour's.
        scales = torch.tensor([[tile.abs().max() / 448 * (1 + 9 * torch.rand(())) for tile in band] for band in bands])
        spread = scales[torch.arange(weight.shape[0]) // height][:, torch.arange(weight.shape[1]) // width]
        values = (weight / spread).to(torch.float8_e4m3fn)
        return {".weight": values, f".{scale_name}": scales if block else scales[0, 0]}, values.float() * spread

    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}, encode


def mxfp4():
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def encode(weight):
        if weight.ndim == 2:
            return {".weight": weight.bfloat16()}, weight
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(120, 124, codes.shape[:-1])
        meant = torch.cat([e2m1, -e2m1])[codes] * 2.0 ** (exponents[..., None] - 127)
        blocks = codes[..., ::2] | codes[..., 1::2] << 4
        return {"_blocks": blocks.byte(), "_scales": exponents.byte()}, meant.flatten(2).transpose(1, 2)

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": kept}, encode


def _random_integers(weight, bits, groups):
    """Values, zero points and scales, inputs by outputs, and the matrix that they mean."""
    values = torch.randint(2**bits, weight.T.shape)
    zeros = torch.randint(2**bits, (len(values) // GROUP, len(weight)))
    scales = ((0.5 + torch.rand(zeros.shape)) * 0.2 / 2**bits).half()
    return values, zeros, scales, ((values - zeros[groups]) * scales[groups].float()).T


def _words(fields, bits):
    """Each row as a stream of bits, lowest first, in 32-bit words."""
    stream = (fields[..., None] >> torch.arange(bits) & 1).reshape(len(fields), -1, 32)
    return (stream << torch.arange(32)).sum(-1).int()


def awq():
    def words(fields):
        return _words(fields.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(weight):
        values, zeros, scales, meant = _random_integers(weight, 4, torch.arange(weight.shape[1]) // GROUP)
        return {".qweight": words(values), ".qzeros": words(zeros), ".scales": scales}, meant

    return {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}, encode


def gptq(bits=4, layout="gptq", reordered=False):
    def encode(weight):
        groups = (torch.randperm if reordered else torch.arange)(weight.shape[1]) // GROUP
        values, zeros, scales, meant = _random_integers(weight, bits, groups)
        if layout == "gptq_v2":
            packed_zeros = _words(zeros, bits)
        elif bits == 3:
            packed_zeros = _words((zeros - 1) % 8, bits)
        else:
            packed_zeros = _words(zeros, bits) - _words(torch.ones_like(zeros), bits)
        parts = {".qweight": _words(values.T, bits).T, ".qzeros": packed_zeros, ".scales": scales}
        return parts | {".g_idx": groups.int()}, meant

    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": False, "desc_act": reordered}
    return config | {"checkpoint_format": layout}, encode


def compressed_tensors(layout, **weights):
    """By the library's own compressor."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)

    def encode(weight):
        groups = weight.unflatten(1, (-1, weights.get("group_size") or weight.shape[1]))
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        plain = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        parts = BaseCompressor.get_value_from_registry(layout).compress(plain, scheme)
        return {f".{name}": part for name, part in parts.items()}, fake_quantize(weight, scales, zeros, scheme.weights)

    config = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return config | {"config_groups": groups, "ignore": ["lm_head", "re:.*mlp.gate$"], "sparsity_config": {}}, encode
