"""A model's formulas as PyTorch code, for an export. It is written from their trees alone, so
that no text of a user's or a checkpoint's reaches a file that will be run."""

from functools import cache
from pathlib import Path

from llmcupy.kernels.formula import tree
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.tree import Node
from llmcupy.model.config import Config

ARITHMETIC = ("+", "-", "*", "/", "//", "%", "**")
# Every other function has our name in torch.
RENAMED = {"softplus": "nn.functional.softplus", "min": "minimum", "max": "maximum"}
# PyTorch does not always round these correctly in fp32, so an exact one goes through fp64.
APPROXIMATE = ("**", "sqrt", "exp", "log", "tanh", "sigmoid", "softplus")
# How attention_weights goes on from the formula's parts, in each of the three forms.
FORMS = {
    "bare": "    return torch.where(visible, f, 0.0)\n",
    "sum": "    divisor = c + torch.where(visible, {g}, 0.0).sum(-1, True)\n"
    "    padding = ~visible.any(-1, True)\n"
    "    return torch.where(visible, f, 0.0) / divisor.masked_fill(padding, 1.0)\n",
    "softmax": "    # The sink is one more key. It is finite, so that a row with no key gives 0.\n"
    "    sink = c.clamp(torch.finfo(c.dtype).min, torch.finfo(c.dtype).max)\n"
    "    return torch.cat([torch.where(visible, f, -inf), sink], -1).softmax(-1)[..., :-1]\n",
}


def leaf_text(node: Node) -> str:
    if node.op == "number":  # a tensor, since PyTorch divides a plain number through a reciprocal
        return f"s.new_tensor({node.value!r})"
    if node.op == "learned":
        return f"learned[{int(node.value)}]"
    return {"s": "s", "forget": "learned[-1]"}.get(node.name, f"at.{node.name}")


def operation_text(node: Node, args: list[str]) -> str:
    if node.op == "**" and node.args[1].op == "number" and not node.exact:
        return f"{args[0]} ** {node.args[1].value!r}"  # a square is then one product
    if node.op in ARITHMETIC + tree.COMPARISONS:
        text = f"{args[0]} {node.op} {args[1]}"
        return text if node.op in ARITHMETIC else f"({text}).float()"
    if node.op == "where":
        return f"torch.where({args[0]} != 0, {args[1]}, {args[2]})"
    return f"torch.{RENAMED.get(node.op, node.op)}({', '.join(args)})"


def function_text(name: str, results: list[Node], returned: str) -> str:
    """One line an operation, so a branch that is used many times is computed once."""
    names: dict[str, str] = {}  # of each line's result, by the line's text

    @cache
    def write(node: Node) -> str:
        if not node.args:
            return leaf_text(node)
        args = [write(arg) for arg in node.args]
        text = operation_text(node, args)
        if node.exact and node.op in APPROXIMATE:
            text = f"({operation_text(node, [f'{arg}.double()' for arg in args])}).float()"
        return names.setdefault(text, f"t{len(names)}")

    last = returned.format(", ".join(map(write, results)))
    lines = "".join(f"    {result} = {text}\n" for text, result in names.items())
    return f"\n\ndef {name}(at, s, *learned):\n{lines}    return {last}\n"


def model_file(config: Config) -> str:
    """modeling_llmcupy.py, whose last function gets its body here, and more functions to call."""
    weighting = config.weighting
    count = len(weighting.learned)
    text = Path(__file__).with_name("modeling_llmcupy.py").read_text("utf-8")
    parts = {"formula": weighting.body}
    text += "    f = WithSlopes.apply(formula, formula_slopes, at, s, *learned)\n"
    if weighting.term != weighting.body:
        parts["term"] = weighting.term
        text += "    g = WithSlopes.apply(term, term_slopes, at, s, *learned)\n"
    if weighting.form != "bare":
        parts["offset"] = weighting.offset
        text += (
            f"    c = WithSlopes.apply(offset, offset_slopes, at, s[..., :1], *learned[:{count}])\n"
        )
    text += FORMS[weighting.form].format(g="g" if "term" in parts else "f")
    if config.activation:
        parts["activation"] = config.activation

    for name, part in parts.items():
        leaves = [tree.SCORE, *map(tree.learned, range(0 if name == "activation" else count))]
        if config.forget and name in ("formula", "term"):
            leaves.append(tree.FORGET)
        slopes = [derivative(part, leaf) for leaf in leaves]
        text += function_text(name, [part], "{}")
        text += function_text(f"{name}_slopes", slopes, "[{}]  # in s and in each of `learned`")
    return f"{text}\n\nREADS_FORGET = {config.forget}\n"
