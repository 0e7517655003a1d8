"""An attention formula as PyTorch code, for an export. It is written from the formula's tree alone,
so that no text of a user's or a checkpoint's reaches a file that will be run."""

from functools import cache
from pathlib import Path

from .. import formula

ARITHMETIC = ("+", "-", "*", "/", "**")
# Every other function has our name in torch.
RENAMED = {"softplus": "nn.functional.softplus", "min": "minimum", "max": "maximum"}
# How attention_weights goes on from the formula's F, in each of the three forms.
FORMS = {
    "bare": "    return torch.where(visible, f, 0.0)\n",
    "sum": "    f = torch.where(visible, f, 0.0)\n"
    "    padding = ~visible.any(-1, True)\n"
    "    return f / ({offset} + f.sum(-1, True)).masked_fill(padding, 1.0)\n",
    "softmax": "    f = torch.where(visible, f, -torch.inf)\n"
    "    no_key = (f == -torch.inf).all(-1, True)\n"
    "    return f.masked_fill(no_key, 0.0).softmax(-1).masked_fill(no_key, 0.0)\n",
}


def leaf_text(node: formula.Node) -> str:
    if node.op == "number":  # a tensor, since PyTorch divides a plain number through a reciprocal
        return f"s.new_tensor({node.value!r})"
    if node.op == "learned":
        return f"learned[{int(node.value)}]"
    return "s" if node.name == "s" else f"at.{node.name}"


def operation_text(node: formula.Node, args: list[str]) -> str:
    if node.op == "**" and node.args[1].op == "number":  # a square is then one product
        return f"{args[0]} ** {node.args[1].value!r}"
    if node.op in ARITHMETIC + formula.tree.COMPARISONS:
        text = f"{args[0]} {node.op} {args[1]}"
        return text if node.op in ARITHMETIC else f"({text}).float()"
    if node.op == "where":
        return f"torch.where({args[0]} != 0, {args[1]}, {args[2]})"
    if node.op == "sqrt" and node.exact:  # PyTorch's fp32 root is not always correctly rounded
        return f"{args[0]}.double().sqrt().float()"
    return f"torch.{RENAMED.get(node.op, node.op)}({', '.join(args)})"


def function_text(name: str, results: list[formula.Node], returned: str) -> str:
    """One line an operation, so a branch that is used many times is computed once."""
    names: dict[str, str] = {}  # of each line's result, by the line's text

    @cache
    def write(node: formula.Node) -> str:
        if not node.args:
            return leaf_text(node)
        text = operation_text(node, [write(arg) for arg in node.args])
        return names.setdefault(text, f"t{len(names)}")

    last = returned.format(", ".join(map(write, results)))
    lines = "".join(f"    {result} = {text}\n" for text, result in names.items())
    return f"\n\ndef {name}(at, s, *learned):\n{lines}    return {last}\n"


def model_file(weighting: formula.Formula) -> str:
    """modeling_llmcupy.py, whose last function gets its body here, and two more to call."""
    leaves = [formula.tree.SCORE, *map(formula.tree.learned, range(len(weighting.learned)))]
    slopes = [formula.slope(weighting.body, leaf) for leaf in leaves]
    text = Path(__file__).with_name("modeling_llmcupy.py").read_text("utf-8")
    text += "    f = WithSlopes.apply(formula, formula_slopes, at, s, *learned)\n"
    text += FORMS[weighting.form].format(offset=leaf_text(weighting.offset))
    text += function_text("formula", [weighting.body], "{}")
    return text + function_text("formula_slopes", slopes, "[{}]  # in s and in each learned scalar")
