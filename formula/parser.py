"""From text to a tree. Python's parser gives the syntax; nothing is ever evaluated."""

import ast
import re
import warnings
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, NoReturn

from .tree import ZERO, Formula, Node, apply, exactly, learned, negative, number, variable

if TYPE_CHECKING or __package__ == "formula":  # in a clone
    from errors import Mistake as Mistake
else:  # installed, as llmcupy.formula
    from ..errors import Mistake as Mistake

MAX_LENGTH = 500
MAX_DEPTH = 64
MAX_LEARNED = 8  # each takes registers in the fused kernels
MAX_NUMBER = 3e38  # the kernels compute in fp32

VARIABLES = ["s", "i", "j", "n", "h", "H"]
ONE_ARGUMENT = ["relu", "exp", "log", "sqrt", "tanh", "sigmoid", "softplus", "abs"]
FUNCTIONS = dict.fromkeys(ONE_ARGUMENT, 1) | {"min": 2, "max": 2, "where": 3}
RESERVED = [*VARIABLES, *FUNCTIONS, "softmax", "sum"]
OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


@lru_cache(maxsize=256)
def parse(text: str, names: tuple[str, ...] = ()) -> Formula:
    """`names` are those of the learned scalars."""
    if len(text) > MAX_LENGTH:
        raise Mistake(f"a formula has at most {MAX_LENGTH} characters, not {len(text):,}")
    if len(names) > MAX_LEARNED:
        raise Mistake(f"a formula learns at most {MAX_LEARNED} scalars, not {len(names):,}")
    for name in names:
        if not re.fullmatch(r"[A-Za-z]\w{0,31}", name, re.ASCII) or name in RESERVED:
            raise Mistake(f"{name[:40]!r} cannot be learned: choose a plain name, such as a or b")

    formula = Reader(" ".join(text.split()), names).formula()
    for index, name in enumerate(names):
        if not formula.body.uses(learned(index)) and formula.offset != learned(index):
            raise Mistake(f"--learn names {name}, which {formula.text} does not use: drop it")
    return formula


class Reader:
    """Turns Python's syntax tree into ours, and refuses whatever the language lacks."""

    def __init__(self, text: str, names: tuple[str, ...]) -> None:
        self.text = text
        self.names = names

    def refuse(self, problem: str, column: int) -> NoReturn:
        shown = re.sub(r"[^ -~]", "?", self.text)  # a checkpoint's text must not drive a terminal
        raise Mistake(
            f"{problem}, at character {column + 1} of the formula\n"
            f"    {shown}\n    {' ' * column}^\n"
            "A formula is F, F / (C + sum) or softmax(F). F has numbers, + - * / ** < <= > >=, "
            f"the names {' '.join([*VARIABLES, *self.names])} (--learn NAME=START adds one) "
            f"and the functions {' '.join(FUNCTIONS)}"
        )

    def syntax(self) -> ast.expr:
        if stray := re.search(r"[^\w .,+\-*/()<>=]", self.text, re.ASCII):
            hint = " (a power is **)" if stray[0] == "^" else ""
            self.refuse(f"{stray[0]!a} is not allowed{hint}", stray.start())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.text, mode="eval").body
        except SyntaxError as error:
            column = error.offset - 1 if error.offset else len(self.text)
            self.refuse(error.msg, column)
        except (RecursionError, MemoryError):  # how Python's parser says "too deep"
            self.refuse(f"it nests more than {MAX_DEPTH} deep", 0)

    def formula(self) -> Formula:
        """Finds which of the three forms the whole has."""
        match whole := self.syntax():
            case ast.Call(ast.Name("softmax"), [body], []):
                return Formula("softmax", self.read(body), ZERO, self.names, self.text)
            case ast.BinOp(body, ast.Div(), ast.Name("sum")):
                return Formula("sum", self.read(body), ZERO, self.names, self.text)
            case ast.BinOp(
                body,
                ast.Div(),
                ast.BinOp(constant, ast.Add(), ast.Name("sum"))
                | ast.BinOp(ast.Name("sum"), ast.Add(), constant),
            ):
                offset = self.read(constant)
                if offset.op not in ("number", "learned"):
                    self.refuse("C must be a number or a learned name", constant.col_offset)
                return Formula("sum", self.read(body), offset, self.names, self.text)
        return Formula("bare", self.read(whole), ZERO, self.names, self.text)

    def read(self, piece: ast.expr, depth: int = 0) -> Node:
        def inner(part: ast.expr) -> Node:
            return self.read(part, depth + 1)

        column = piece.col_offset
        if depth > MAX_DEPTH:
            self.refuse(f"it nests more than {MAX_DEPTH} deep", column)
        match piece:
            case ast.Constant(int(value) | float(value)) if not isinstance(value, bool):
                if value > MAX_NUMBER:
                    self.refuse(f"a number is at most {MAX_NUMBER:g}", column)
                return number(value)
            case ast.Name(name) if name in VARIABLES:
                return variable(name)
            case ast.Name(name) if name in self.names:
                return learned(self.names.index(name))
            case ast.UnaryOp(ast.UAdd(), operand):
                return inner(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return negative(inner(operand))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return arithmetic(OPERATORS[type(op)], inner(left), inner(right))
            case ast.Compare(left, ops, rest) if all(type(op) in COMPARISONS for op in ops):
                # As in Python, a < b < c holds where both comparisons do.
                sides = [inner(side) for side in [left, *rest]]
                tests = [
                    apply(COMPARISONS[type(op)], *sides[k : k + 2]) for k, op in enumerate(ops)
                ]
                if depth + len(tests) > MAX_DEPTH:
                    self.refuse(f"it nests more than {MAX_DEPTH} deep", column)
                return reduce(lambda a, b: apply("*", a, b), map(exactly, tests))
            case ast.Call(ast.Name(name), args, keywords) if name in FUNCTIONS:
                if len(args) != FUNCTIONS[name] or keywords:
                    self.refuse(f"{name} takes {FUNCTIONS[name]} plain argument(s)", column)
                first, *others = map(inner, args)
                return apply(name, exactly(first) if name == "where" else first, *others)
            case ast.Name(name) | ast.Call(ast.Name(name)):
                known = name in RESERVED or name in self.names
                self.refuse(f"{name} cannot stand here" if known else f"{name} is unknown", column)
        self.refuse("this is not part of the language", column)


def arithmetic(op: str, left: Node, right: Node) -> Node:
    # a / b**c becomes a * b**-c, which saves a division.
    if op == "/" and right.op == "**" and right.args[1].op == "number":
        base, exponent = right.args
        return apply("*", left, apply("**", base, negative(exponent)))
    return apply(op, left, right)
