"""transformers' GPT-2 with an attention of its own, which is the last three functions.

`llmcupy export` writes this file into a model's folder. llmcupy itself never imports it.

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
"""

from types import SimpleNamespace

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, QuantizedCache
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention


class LlmcupyConfig(GPT2Config):
    """GPT-2's settings, and `llmcupy`, which describes the attention and the positions."""

    model_type = "llmcupy"


class LlmcupyForCausalLM(GPT2LMHeadModel):
    config_class = LlmcupyConfig
    _supports_sdpa = _supports_flash_attn = _supports_attention_backend = False
    _can_compile_fullgraph = False
    _keep_in_fp32_modules_strict = ("learned",)  # a rounded scalar could pick other keys

    def __init__(self, config):
        super().__init__(config)
        if config.llmcupy["rope"]:
            self.transformer.wpe = NoPositions()
        for layer, block in enumerate(self.transformer.h):
            block.attn = Attention(config, layer)
        self.transformer.register_forward_pre_hook(prepare_call, with_kwargs=True)
        self.post_init()

    def _get_static_cache_init_shape(self):
        return None  # the cache then takes its shape from our keys, which have one more channel


def prepare_call(transformer, args, options):
    """Refuses what a formula cannot follow, and gives padding no position."""
    mask = options.get("attention_mask")
    if options.get("is_causal") is False or isinstance(options.get("cache"), QuantizedCache):
        raise ValueError("an attention formula takes neither is_causal=False nor a QuantizedCache")
    if mask is not None and mask.ndim == 4 and mask.dtype != torch.bool:
        if not ((mask == 0) | (mask < -1000)).all():
            raise ValueError("a 4-D attention_mask only hides keys: give booleans, or 0 and -inf")
    elif mask is not None and mask.ndim == 2 and options.get("position_ids") is None:
        given = [*args, options.get("input_ids"), options.get("inputs_embeds")]
        count = next((tokens.shape[1] for tokens in given if tokens is not None), 0)
        options["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0)[:, -count:]
    return args, options


class NoPositions(nn.Module):
    def forward(self, position_ids):
        return position_ids.new_zeros(())  # which GPT-2 adds to the tokens' embeddings


def rotate(x, positions):
    """Turn each pair (x[d], x[d + D/2]) of a head by its position's angle."""
    size = x.shape[-1]
    angles = positions * 10000.0 ** (-torch.arange(0, size, 2).to(x) / size)
    cos, sin = angles.cos(), angles.sin()
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(GPT2Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer_idx=layer)
        count = len(config.llmcupy["learn"])
        self.learned = nn.Parameter(torch.zeros(count, config.n_head)) if count else None

    def forward(self, x, attention_mask, position_ids, cache=None, **options):
        heads = self.num_heads
        q, k, v = self.c_attn(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = q.float(), k.float()  # the formula runs in fp32, whatever the model's type
        i = position_ids[..., None, :, None].to(q)
        if self.config.llmcupy["rope"]:
            q, k = rotate(q, i), rotate(k, i)

        # A key carries its position as one more channel, so that the cache remembers both.
        k = torch.cat([k, i.expand_as(k[..., :1])], -1)
        cache = options.get("past_key_values", cache)  # its name in older versions of transformers
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        j = torch.minimum(k[:, :1, None, :, -1].detach(), i)
        with torch.autocast(x.device.type, enabled=False):
            s = q @ k[..., :-1].mT * (self.scaling / self.config.llmcupy["temperature"])

        h = torch.arange(heads).to(s).view(heads, 1, 1)
        at = SimpleNamespace(i=i, j=j, n=i + 1, h=h, H=s.new_tensor(heads))
        learned = [] if self.learned is None else self.learned.float()[:, :, None, None]
        visible = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
        weights = self.attn_dropout(attention_weights(visible, at, s, *learned).to(v.dtype))
        y = (weights @ v).transpose(1, 2).flatten(2)
        return self.resid_dropout(self.c_proj(y)), weights


class WithSlopes(torch.autograd.Function):
    """A formula with the trainer's slopes. Autograd's differ at ties, and are NaN beside poles."""

    @staticmethod
    def forward(ctx, value, slopes, at, *inputs):
        ctx.slopes, ctx.at = slopes, at
        ctx.save_for_backward(*inputs)
        return value(at, *inputs).expand_as(inputs[0])

    @staticmethod
    def backward(ctx, df):
        inputs = ctx.saved_tensors
        # A hidden key has no gradient, whatever its slope.
        terms = [torch.where(df != 0, df * slope, 0.0) for slope in ctx.slopes(ctx.at, *inputs)]
        gradients = [term.sum_to_size(x.shape) for term, x in zip(terms, inputs, strict=True)]
        return None, None, None, *gradients


def attention_weights(visible, at, s, *learned):
    """The weight of each key for each query, as (batch, heads, queries, keys).

    s is their score. `at` has the query's position i, the key's j, n = i + 1, and the head h of H.
    `learned` has the trained scalars in the order of "learn" in config.json.
    """
