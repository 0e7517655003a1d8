"""transformers' GPT-2 with formulas of its own, which are the functions at the end.

`llmcupy export` writes this file into a model's folder. llmcupy itself never imports it.

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
"""

from types import SimpleNamespace

import torch
from torch import inf, nn  # noqa: F401 (the formulas use inf)
from transformers import GPT2Config, GPT2LMHeadModel, QuantizedCache
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention
from transformers.utils.versions import require_version

require_version("transformers>=4.57.1", "This model needs a newer one: pip install -U transformers")


class LlmcupyConfig(GPT2Config):
    """GPT-2's settings, and `llmcupy`, which describes the attention, positions and MLP."""

    model_type = "llmcupy"


class LlmcupyForCausalLM(GPT2LMHeadModel):
    config_class = LlmcupyConfig
    _supports_sdpa = _supports_flash_attn = _supports_attention_backend = False
    _can_compile_fullgraph = False
    _keep_in_fp32_modules_strict = ["learned"]  # noqa: RUF012 (rounded, they could pick other keys)

    def __init__(self, config):
        super().__init__(config)
        if config.llmcupy["rope"]:
            self.transformer.wpe = NoPositions()
        for layer, block in enumerate(self.transformer.h):
            block.attn = Attention(config, layer)
            if config.llmcupy["mlp"] != "gelu":
                block.mlp.act = Activation()
        self.transformer.register_forward_pre_hook(prepare_call, with_kwargs=True)
        self.register_forward_pre_hook(name_arguments, with_kwargs=True)
        # Checkpointing may cut the later layers' gradient off from the first layer's values.
        self.supports_gradient_checkpointing = not config.llmcupy["value_residual"]
        self.post_init()

    def post_init(self):
        # transformers 4 refuses to keep in fp32 a weight that the model lacks, or lacks so far.
        has_learned = any(name.endswith("learned") for name, _ in self.named_parameters())
        self._keep_in_fp32_modules_strict = ["learned"] if has_learned else []
        super().post_init()

    def _get_static_cache_init_shape(self):
        return None  # the cache then takes its shape from our keys, which have more channels

    def tie_weights(self, *args, **options):
        # transformers 5.3 forgets that the file has no head, and would leave the head empty.
        if self.lm_head.weight.is_meta and options.get("missing_keys") is not None:
            options["missing_keys"].add("lm_head.weight")
        super().tie_weights(*args, **options)


def name_arguments(model, args, options):
    """GPT-2's second argument is a cache. A tensor there means model(ids, mask, labels)."""
    if len(args) > 1 and torch.is_tensor(args[1]):
        names = ["attention_mask", "labels", "cache"]
        return args[:1], dict(zip(names, args[1:], strict=False), **options)


def prepare_call(transformer, args, options):
    """Refuses what a formula cannot follow, gives padding no position, and finds the documents."""
    ids = args[0] if args else options.get("input_ids")
    end_of_text = transformer.config.llmcupy["end_of_text"]
    if end_of_text is not None:
        if ids is None:
            raise ValueError("same_doc looks for end-of-text in input_ids: give no inputs_embeds")
        options["begins_document"] = (ids == end_of_text)[:, None, :, None]

    mask = options.get("attention_mask")
    cache = cache_in(options, *args[1:2])
    if options.get("is_causal") is False or isinstance(cache, QuantizedCache):
        raise ValueError("an attention formula takes neither is_causal=False nor a QuantizedCache")
    is_added = mask is not None and mask.ndim == 4 and mask.dtype != torch.bool
    if is_added and not ((mask == 0) | (mask < -1000)).all():
        raise ValueError("a 4-D attention_mask only hides keys: give booleans, or 0 and -inf")

    if options.get("position_ids") is None:
        count = (options["inputs_embeds"] if ids is None else ids).shape[1]
        if mask is not None and mask.ndim == 2:
            options["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0)[:, -count:]
        else:
            seen = 0 if cache is None else cache.get_seq_length()
            options["position_ids"] = seen + torch.arange(count, device=transformer.device)[None]
    # Older versions of transformers do not hand position_ids on to the layers.
    options["positions"] = options["position_ids"]
    options["first_values"] = []  # the first layer leaves its own here
    return args, options


def cache_in(options, default=None):
    """The cache among a call's arguments. Older versions of transformers give it another name."""
    named = [options.get("cache"), options.get("past_key_values")]
    return next((cache for cache in named if cache is not None), default)


class NoPositions(nn.Module):
    def forward(self, position_ids):
        return position_ids.new_zeros(())  # which GPT-2 adds to the tokens' embeddings


class Activation(nn.Module):
    def forward(self, x):
        y = WithSlopes.apply(activation, activation_slopes, None, x.float())  # noqa: F821
        return y.to(x.dtype)


def rotate(x, positions, fraction, base):
    """Turn a fraction of a head's pairs (x[d], x[d + D/2]) by their position's angle."""
    turning = round(fraction * x.shape[-1])
    channels = torch.arange(0, x.shape[-1], 2).to(x)
    angles = positions * torch.where(channels < turning, base ** (-channels / turning), 0.0)
    cos, sin = angles.cos(), angles.sin()
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def head_logits(x, weight):
    """A number for each head and token, as (batch, heads, tokens, 1)."""
    return (x @ weight * len(weight) ** -0.5).float().mT[..., None]


class Attention(GPT2Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer_idx=layer)
        C, H, settings = config.n_embd, config.n_head, config.llmcupy

        def weight(is_wanted, *shape):
            return nn.Parameter(torch.zeros(shape)) if is_wanted else None

        self.learned = weight(settings["learn"], len(settings["learn"]), H)
        self.shift = weight(settings["kv_shift"], 2, C)
        self.vmix = weight(settings["value_residual"], H)
        self.gatew = weight(settings["attention_gate"], C, H)
        self.forgetw = weight(READS_FORGET, C, H)  # noqa: F821
        self.forgetb = weight(READS_FORGET, H)  # noqa: F821

    def forward(self, x, attention_mask, positions, first_values, **options):
        heads = self.num_heads
        settings = SimpleNamespace(**self.config.llmcupy)
        # The formula runs in fp32, whatever the model's type.
        qkv = self.c_attn(x)
        q, k, v = qkv.float().unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        i = positions[..., None, :, None].to(q)
        visible = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0

        # So that the cache remembers them, a key and a value each carry two more channels.
        begins = options.get("begins_document", torch.zeros_like(i))
        keys_left = visible.sum(-1, True) - visible.cumsum(-1)
        previous = (keys_left > 1).sum(-1, True) + 1  # its place in the cache, from 1; 0 for none
        previous = previous * (visible.sum(-1, True) > 1) * (begins == 0) * (i > 0)
        rate = torch.zeros_like(i)
        if self.forgetw is not None:
            logits = head_logits(x, self.forgetw) + self.forgetb[:, None, None]
            rate = nn.functional.softplus(logits).clamp(max=2**24)
        k = torch.cat([k, *(more.expand_as(k[..., :1]) for more in (i, previous))], -1)
        v = torch.cat([v, *(more.expand_as(v[..., :1]) for more in (begins, rate))], -1)
        cache = cache_in(options)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, options)  # older caches read cache_position
        k, j, previous = k[..., :-2], k[:, :1, :, -2:-1].detach(), k[..., -1:].long()
        v, begins, rate = v[..., :-2], v[:, :1, None, :, -2].detach(), v[..., -1:].mT

        k, v = self.mixed(k, v, previous, first_values)
        if settings.qk_norm:
            q, k = (part * (part.square().mean(-1, True) + 1e-6).rsqrt() for part in (q, k))
        if settings.rope and settings.rope_fraction:
            q = rotate(q, i, settings.rope_fraction, settings.rope_base)
            k = rotate(k, j, settings.rope_fraction, settings.rope_base)
        with torch.autocast(x.device.type, enabled=False):
            s = q @ k.mT * (self.head_dim**-0.5 / settings.temperature)

        j = torch.minimum(j.mT, i)
        document_start = (j * visible * begins).amax(-1, True)
        h = torch.arange(heads).to(s).view(heads, 1, 1)
        at = SimpleNamespace(i=i, j=j, n=i + 1, h=h, H=s.new_tensor(heads))
        at.layer, at.layers = s.new_tensor([self.layer_idx, self.config.n_layer])
        at.same_doc = (j >= document_start).float()
        learned = [] if self.learned is None else list(self.learned.float()[:, :, None, None])
        if self.forgetw is not None:  # each key's is the sum of the rates after it
            later = nn.functional.pad((rate * visible)[..., 1:], (0, 1))
            learned.append(later.flip(-1).cumsum(-1).flip(-1))
        weights = self.attn_dropout(attention_weights(visible, at, s, *learned).to(qkv.dtype))
        y = weights @ v.to(qkv.dtype)
        if self.gatew is not None:
            y = y * 2 * head_logits(x, self.gatew).sigmoid().to(y.dtype)
        return self.resid_dropout(self.c_proj(y.transpose(1, 2).flatten(2))), weights

    def mixed(self, k, v, previous, first_values):
        """The keys and values after the KV shift and the value residual."""

        def shifted(x, share):
            before = nn.functional.pad(x, (0, 0, 1, 0)).gather(-2, previous.expand_as(x))
            return x + share.view(self.num_heads, 1, -1) * (before - x)

        if self.layer_idx == 0:
            first_values[:] = [v]
        if self.shift is not None:
            k, v = shifted(k, self.shift[0]), shifted(v, self.shift[1])
        if self.vmix is not None:
            v = v + self.vmix[:, None, None] * (first_values[0] - v)
        return k, v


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

    s is their score. `at` has the formula's other variables, such as the positions i and j.
    `learned` has the trained scalars in the order of "learn" in config.json, and then `forget`.
    """
