"""An attention formula as PyTorch code, for an export. It is written from the formula's tree alone,
so that no text of a user's or a checkpoint's reaches a file that will be run."""

import ast
from pathlib import Path

from . import formula

ARITHMETIC = ("+", "-", "*", "/", "**")
COMPARISONS = ("<", "<=", ">", ">=")
# Every other function has our name in torch.
RENAMED = {"softplus": "F.softplus", "min": "torch.minimum", "max": "torch.maximum"}


def expression(node: formula.Node, as_tensor: bool = True) -> str:
    if node.op == "number":
        return f"s.new_tensor({node.value!r})" if as_tensor else f"({node.value!r})"
    if node.op == "variable":
        return node.name
    if node.op == "learned":
        return f"learned[{int(node.value)}]"

    if node.op in ARITHMETIC + COMPARISONS:
        # One side may stay a plain number. Between two, Python would raise where NumPy gives inf.
        left, right = node.args
        text = f"({expression(left, right.op == 'number')} {node.op} {expression(right, False)})"
        return text if node.op in ARITHMETIC else text + ".float()"
    args = [expression(arg) for arg in node.args]
    if node.op == "negative":
        return f"(-{args[0]})"
    if node.op == "where":
        return f"torch.where({args[0]} != 0, {args[1]}, {args[2]})"
    return RENAMED.get(node.op, f"torch.{node.op}") + f"({', '.join(args)})"


def model_file(weighting: formula.Formula) -> str:
    """modeling_llmcupy.py, whose last function gets its body here."""
    lines = [f"f = {expression(weighting.body)}"]
    if weighting.form == "softmax":
        lines.append("return torch.where(visible, f, -torch.inf).softmax(-1)")
    elif weighting.form == "sum":
        lines.append("f = torch.where(visible, f, 0.0)")
        lines.append(f"return f / ({expression(weighting.offset, False)} + f.sum(-1, True))")
    else:
        lines.append("return torch.where(visible, f, 0.0)")

    text = Path(__file__).with_name("modeling_llmcupy.py").read_text("utf-8")
    for line in lines:
        text += f"    {ast.unparse(ast.parse(line))}\n"  # which drops the needless brackets
    return text
