"""Run by test_transformers.py, away from the clone: what transformers makes of each model.

jobs.json gives each job's folder and ids, and the answers go to JOB.npz.
"""

import json
import runpy
from pathlib import Path

import numpy as np
import torch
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
        with torch.enable_grad():
            network(ids, labels=ids).loss.backward()
        answers["gradients"] = [weight.grad.norm() for weight in network.parameters()]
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
    np.savez(name + ".npz", **{key: np.array(value) for key, value in examine(**job).items()})
save_as_nanogpt()
runpy.run_path("convert.py")
