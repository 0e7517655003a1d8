"""GPT-2 with an attention of its own, for transformers. The attention is the last function.

`llmcupy export` writes this file into a model's folder. llmcupy itself never imports it.

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
"""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import DynamicCache, GenerationMixin, GPT2Config, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.pytorch_utils import Conv1D


class LlmcupyConfig(GPT2Config):
    """GPT-2's settings, and `llmcupy`, which describes the attention and the positions."""

    model_type = "llmcupy"


def rotate(x, positions):
    """Turn each pair (x[d], x[d + D/2]) of a head by its position's angle."""
    size = x.shape[-1]
    speeds = 10000.0 ** (-torch.arange(0, size, 2, device=x.device) / size)
    angles = positions * speeds
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.config = config
        self.layer = layer
        self.c_attn = Conv1D(3 * config.n_embd, config.n_embd)
        self.c_proj = Conv1D(config.n_embd, config.n_embd)
        count = len(config.llmcupy["learn"])
        self.learned = nn.Parameter(torch.zeros(count, config.n_head)) if count else None

    def forward(self, x, i, j, visible, cache):
        heads = self.config.n_head
        q, k, v = self.c_attn(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        if self.config.llmcupy["rope"]:
            q = rotate(q, i)
            k = rotate(k, i)
        if cache is not None:
            k, v = cache.update(k, v, self.layer)

        # The formula runs in fp32. Hidden keys get a harmless score, which keeps gradients finite.
        s = q.float() @ k.float().mT / (q.shape[-1] ** 0.5 * self.config.llmcupy["temperature"])
        s = s.masked_fill(~visible, 0.0)
        h = torch.arange(heads).to(s).view(heads, 1, 1)
        learned = None if self.learned is None else self.learned.float()[:, :, None, None]
        weights = attention_weights(s, i, j, i + 1, h, s.new_tensor(heads), learned, visible)
        weights = weights.expand_as(s).to(v.dtype)
        return self.c_proj((weights @ v).transpose(1, 2).flatten(2)), weights


class LlmcupyForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LlmcupyConfig
    base_model_prefix = "transformer"

    def __init__(self, config):
        super().__init__(config)
        width = config.n_embd
        self.transformer = nn.Module()
        self.transformer.wte = nn.Embedding(config.vocab_size, width)
        if not config.llmcupy["rope"]:
            self.transformer.wpe = nn.Embedding(config.n_positions, width)
        self.transformer.h = nn.ModuleList()
        for layer in range(config.n_layer):
            block = nn.Module()
            block.ln_1 = nn.LayerNorm(width)
            block.attn = Attention(config, layer)
            block.ln_2 = nn.LayerNorm(width)
            block.mlp = GPT2MLP(4 * width, config)
            self.transformer.h.append(block)
        self.transformer.ln_f = nn.LayerNorm(width)
        self.post_init()

    def get_input_embeddings(self):
        return self.transformer.wte

    def forward(self, input_ids, attention_mask=None, labels=None, cache=None, **options):
        """`options` are use_cache and output_attentions."""
        if cache is None:
            cache = options.get("past_key_values")  # its name in older versions of transformers
        if cache is None and options.get("use_cache"):
            cache = DynamicCache()
        batch, count = input_ids.shape
        if attention_mask is None:
            past = 0 if cache is None else cache.get_seq_length()
            attention_mask = input_ids.new_ones(batch, past + count)

        # A query sees the tokens up to itself. Padding has no position, and only it sees itself.
        keys = torch.arange(attention_mask.shape[1], device=input_ids.device)
        queries = keys[-count:, None]
        visible = (keys < queries) & attention_mask.bool()[:, None, None] | (keys == queries)
        positions = (attention_mask.long().cumsum(1) - 1).clamp(min=0)
        i = positions[:, None, -count:, None].float()
        j = torch.minimum(positions[:, None, None].float(), i)

        x = self.transformer.wte(input_ids)
        if not self.config.llmcupy["rope"]:
            x = x + self.transformer.wpe(positions[:, -count:])
        maps = ()
        for block in self.transformer.h:
            attended, weights = block.attn(block.ln_1(x), i, j, visible, cache)
            if options.get("output_attentions", self.config.output_attentions):
                maps += (weights,)
            x = x + attended
            x = x + block.mlp(block.ln_2(x))
        x = self.transformer.ln_f(x)
        logits = F.linear(x, self.transformer.wte.weight)

        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss, logits, cache, attentions=maps or None)


def attention_weights(s, i, j, n, h, H, learned, visible):
    """The weight of the key at position j for the query at i, as (batch, heads, queries, keys).

    s is their score, n is i + 1, and h is the head, of H. `learned` has the trained scalars in the
    order of "learn" in config.json. A key that is not `visible` has weight 0.
    """
