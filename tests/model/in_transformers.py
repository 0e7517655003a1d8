"""Run by test_transformers.py, away from the clone: what transformers makes of each model.

jobs.json gives each job's folder and ids, and the answers go to JOB.npz.
"""

import json
import runpy
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

torch.set_grad_enabled(False)


def generations(network, ids):
    """The logits of greedy generation from a left-padded batch: a long prompt and a short one."""
    padded = torch.stack([ids[:5], torch.cat([ids[:3], ids[:2]])])
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]])
    options = {"max_new_tokens": 4, "eos_token_id": -1, "pad_token_id": 0, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    fed = []
    hook = network.get_input_embeddings().register_forward_hook(
        lambda module, inputs, output: fed.append(inputs[0].shape[1])
    )
    result = network.generate(padded, attention_mask=mask, **options)
    hook.remove()
    logits = torch.stack(result.logits, 1)
    return {"generated": result.sequences[:, 5:], "generated_logits": logits, "fed": fed}


def gradients(network, *args, **options):
    network.zero_grad()
    with torch.enable_grad():
        network(*args, **options).loss.backward()
    return {name: weight.grad for name, weight in network.named_parameters()}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def calls(folder, ids):
    """A result of each argument of GPT-2's forward."""
    network = load(folder, attn_implementation="eager")
    ids = torch.tensor(ids)
    count = ids.shape[1]
    places = torch.arange(count)[None]
    mask = (places < count - 2).long()
    window = torch.ones(1, 1, count, count).tril().triu(-2).log()
    arguments = {
        "packed": {"position_ids": places % 4, "use_cache": False},
        "spread": {"position_ids": places * 5 // 4},
        "token_types": {"token_type_ids": ids.flip(1)},
        "last_logits": {"logits_to_keep": 2},
        "window": {"attention_mask": window},
    }
    answers = {name: network(ids, **options).logits for name, options in arguments.items()}
    answers["padded"] = network(ids, attention_mask=mask).logits[:, :-2]
    answers["embeddings"] = network(inputs_embeds=network.get_input_embeddings()(ids) * 2).logits
    answers["hidden_states"] = torch.stack(network(ids, output_hidden_states=True).hidden_states)
    answers["tuple"] = network(ids, labels=ids, return_dict=False)[1]
    answers["accumulated"] = network(ids, labels=ids, num_items_in_batch=32).loss
    answers["shifted"] = network(ids, labels=ids, shift_labels=ids).loss
    past = network(ids[:, :-2]).past_key_values
    answers["cache"] = network(ids[:, -2:], past_key_values=past).logits

    generating = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    for name, options in {
        "static": {"cache_implementation": "static"},
        "chunked": {"cache_implementation": "static", "prefill_chunk_size": 4},
        "beams": {"num_beams": 2},
    }.items():
        answers[name] = torch.stack(network.generate(ids, **generating, **options).logits)

    network.gradient_checkpointing_enable()
    answers["checkpointed"] = next(iter(gradients(network.train(), ids, labels=ids).values()))
    network.resize_token_embeddings(9, mean_resizing=False)
    logits = network.eval()(ids).logits
    return answers | {"resized": logits[..., :4], "vocab": logits.shape[-1]}


def positions(folder, ids):
    """Pairs of logits that must agree under a formula of i, j and same_doc; and what is refused."""
    network = load(folder)
    ids = torch.tensor(ids)
    places = torch.arange(ids.shape[1])[None]
    whole = network(ids).logits
    packed = network(ids, position_ids=places % 5, use_cache=False).logits
    answers = {"packed": [packed[:, 5:], network(ids[:, 5:]).logits]}

    spread = {"position_ids": places * 5 // 4, "attention_mask": torch.ones_like(ids)}
    past = network(ids[:, :-2], position_ids=spread["position_ids"][:, :-2]).past_key_values
    rest = network(ids[:, -2:], past_key_values=past, position_ids=spread["position_ids"][:, -2:])
    answers["spread"] = [rest.logits, network(ids, **spread).logits[:, -2:]]

    padded = network(ids.roll(2, 1), attention_mask=(places >= 2).long()).logits
    answers["padded"] = [padded[:, 2:], whole[:, :-2]]
    mask, labels = (places >= 2).long(), ids.flip(1)
    by_name = network(ids, attention_mask=mask, labels=labels)
    answers["by_place"] = [network(ids, mask, labels).loss, by_name.loss]
    # An end of text that is padding begins no document.
    gap = network(ids, attention_mask=(places != 2).long()).logits
    answers["gap"] = [gap[:, 3:], network(ids[:, places[0] != 2]).logits[:, 2:]]
    cache = transformers.StaticCache(network.config, 12)
    pieces = [network(piece, past_key_values=cache).logits for piece in ids.split([4, 2, 2, 1], 1)]
    answers["static"] = [torch.cat(pieces, 1), whole]
    causal = (places <= places.T)[None, None]
    answers["booleans"] = [network(ids, attention_mask=causal).logits, whole]

    answers["refusals"] = []
    for call in [
        lambda: network(ids, attention_mask=causal.float()),
        lambda: network(ids, is_causal=False),
        lambda: network(ids, encoder_hidden_states=torch.zeros(1, 2, 8)),
        lambda: network(ids, cache=object.__new__(transformers.QuantizedCache)),
        lambda: load(folder, attn_implementation="sdpa"),
        lambda: network(inputs_embeds=torch.zeros(1, 2, 8)),
    ]:
        try:
            call()
        except ValueError as error:
            answers["refusals"].append(str(error))
    return answers


def picked_keys(folder, ids):
    ids = torch.tensor(ids)
    answers = {}
    for name in ("float32", "bfloat16", "float16", "autocast"):
        network = load(folder, dtype=name.replace("autocast", "float32"))
        with torch.autocast("cpu", enabled=name == "autocast"):
            answers[name] = network(ids, output_attentions=True).attentions[0][0] != 0
    return answers


def examine(folder, ids, text=None, save=False, trust=False):
    ids = torch.tensor(ids)
    network = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=trust, attn_implementation="eager"
    )
    output = network(ids, labels=ids, output_attentions=True)
    answers = {"class": type(network).__name__, "loss": output.loss, "logits": output.logits[0]}
    answers["attention"] = torch.stack(output.attentions)[:, 0]
    answers |= generations(network, ids[0])
    if text:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        answers["ids"] = tokenizer.encode(text)
        answers["text"] = tokenizer.decode(answers["ids"])
        answers["vocab_and_end"] = str([len(tokenizer), tokenizer.eos_token_id])
    if save:
        network.save_pretrained(folder + "-back")
        if text:
            tokenizer.save_pretrained(folder + "-back")
        answers |= gradients(network, ids, labels=ids)
    return answers


def save_as_nanogpt():
    """A ckpt.pt as nanoGPT's train.py leaves it, compiled and without biases; and its logits."""
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 11}
    network = GPT2LMHeadModel(GPT2Config(**sizes, n_positions=6, initializer_range=0.5)).eval()
    state = {}
    for name, tensor in network.state_dict().items():
        if name.endswith("weight"):  # its layers are nn.Linear, which is (out, in)
            state["_orig_mod." + name] = tensor.t() if ".h." in name else tensor
    torch.save({"model": state, "model_args": sizes | {"block_size": 6, "bias": False}}, "ckpt.pt")
    np.save("nanogpt.npy", network(torch.tensor([[1, 2, 3]])).logits[0])


for name, job in json.loads(Path("jobs.json").read_text()).items():
    found = globals()[job.pop("question", "examine")](**job)
    np.savez(name + ".npz", **{key: np.array(value) for key, value in found.items()})
save_as_nanogpt()
runpy.run_path("convert.py")
