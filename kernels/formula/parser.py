"""From text to a tree. Python's parser gives the syntax; nothing is ever evaluated."""

import ast
import math
import re
import warnings
from functools import lru_cache, reduce
from typing import NoReturn

from llmcupy import Mistake
from llmcupy.kernels.formula import tree
from llmcupy.kernels.formula.tree import (
    ONE,
    ZERO,
    Formula,
    Node,
    apply,
    exactly,
    learned,
    negative,
    number,
    variable,
)

MAX_LENGTH = 500
MAX_DEPTH = 64
MAX_LEARNED = 8  # each takes registers in the fused kernels
MAX_NUMBER = 3e38  # the kernels compute in fp32

VARIABLES = ["s", "i", "j", "n", "h", "H"]
# A learned scalar may take one of these names, and then hides it.
MAY_BE_HIDDEN = {name: variable(name) for name in ("layer", "layers", "same_doc", "forget")}
MAY_BE_HIDDEN["inf"] = number(math.inf)
ONE_ARGUMENT = ["relu", "exp", "log", "sqrt", "tanh", "sigmoid", "softplus", "abs"]
FUNCTIONS = dict.fromkeys(ONE_ARGUMENT, 1) | {"min": 2, "max": 2, "where": 3}
RESERVED = [*VARIABLES, *FUNCTIONS, "softmax", "sum"]
OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
OPERATORS |= {ast.FloorDiv: "//", ast.Mod: "%"}
COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
COMPARISONS |= {ast.Eq: "==", ast.NotEq: "!="}
FORMS = "A formula is F, F / (C + sum), F / (C + sum(G)), softmax(F) or softmax(F, sink=X). "


@lru_cache(maxsize=256)
def parse(text: str, names: tuple[str, ...] = ()) -> Formula:
    """`names` are those of the learned scalars."""
    if len(names) > MAX_LEARNED:
        raise Mistake(f"a formula learns at most {MAX_LEARNED} scalars, not {len(names):,}")
    for name in names:
        if not re.fullmatch(r"[A-Za-z]\w{0,31}", name, re.ASCII) or name in RESERVED:
            raise Mistake(f"{name[:40]!r} cannot be learned: choose a plain name, such as a or b")

    words = {name: variable(name) for name in VARIABLES} | MAY_BE_HIDDEN
    words |= {name: learned(index) for index, name in enumerate(names)}
    formula = Reader(text, words, FORMS + "--learn NAME=START adds a name. ").formula(names)
    for index, name in enumerate(names):
        if not formula.uses(learned(index)):
            raise Mistake(f"--learn names {name}, which {formula.text} does not use: drop it")
    return formula


@lru_cache(maxsize=256)
def parse_activation(text: str) -> Node:
    """A function of x for the MLP. In the tree, x is the score."""
    reader = Reader(text, {"x": tree.SCORE, "inf": MAY_BE_HIDDEN["inf"]})
    return reader.read(reader.syntax())


class Reader:
    """Turns Python's syntax tree into ours, and refuses whatever the language lacks."""

    def __init__(self, text: str, words: dict[str, Node], advice: str = "") -> None:
        if len(text) > MAX_LENGTH:
            raise Mistake(f"a formula has at most {MAX_LENGTH} characters, not {len(text):,}")
        self.text = " ".join(text.split())
        self.words = words  # what each name stands for
        self.advice = advice

    def refuse(self, problem: str, column: int) -> NoReturn:
        shown = re.sub(r"[^ -~]", "?", self.text)  # a checkpoint's text must not drive a terminal
        raise Mistake(
            f"{problem}, at character {column + 1} of the formula\n"
            f"    {shown}\n    {' ' * column}^\n"
            f"{self.advice}The language has numbers, {' '.join(OPERATORS.values())} "
            f"{' '.join(COMPARISONS.values())} and or not if else, "
            f"the names {' '.join(self.words)} and the functions {' '.join(FUNCTIONS)}"
        )

    def syntax(self) -> ast.expr:
        if stray := re.search(r"[^\w .,+\-*/()<>=!%]", self.text, re.ASCII):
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

    def formula(self, names: tuple[str, ...]) -> Formula:
        """Finds which of the three forms the whole has."""
        match whole := self.syntax():
            case ast.Call(ast.Name("softmax"), [inside], [] | [ast.keyword("sink")] as sink):
                body = self.read(inside)
                offset = self.offset(sink[0].value, "the sink") if sink else tree.MINUS_INF
                return Formula("softmax", body, body, offset, names, self.text)
            case ast.Call(ast.Name("softmax")):
                self.refuse("softmax takes F and, if you like, sink=X", 0)
            case ast.BinOp(above, ast.Div(), below):
                for constant, total in orders_of_a_sum(below):
                    match total:
                        case ast.Name("sum"):
                            inside = above
                        case ast.Call(ast.Name("sum"), [inside], []):
                            pass
                        case _:
                            continue
                    parts = self.read(above), self.read(inside), self.offset(constant, "C")
                    return Formula("sum", *parts, names, self.text)
        body = self.read(whole)
        return Formula("bare", body, body, ZERO, names, self.text)

    def offset(self, piece: ast.expr, name: str) -> Node:
        node = self.read(piece)
        if node.uses(*tree.WITHIN_A_HEAD):
            allowed = "a number, or come from h, H, layer, layers and learned names"
            self.refuse(f"{name} must be {allowed}", piece.col_offset)
        return node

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
            case ast.Name(name) if name in self.words:
                return self.words[name]
            case ast.UnaryOp(ast.UAdd(), operand):
                return inner(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return negative(inner(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return exactly(apply("==", inner(operand), ZERO))
            case ast.BoolOp(op, operands):
                if depth + len(operands) > MAX_DEPTH:
                    self.refuse(f"it nests more than {MAX_DEPTH} deep", column)
                return reduce(both if isinstance(op, ast.And) else either, map(inner, operands))
            case ast.IfExp(condition, a, b):
                return apply("where", exactly(inner(condition)), inner(a), inner(b))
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
                return reduce(both, map(exactly, tests))
            case ast.Call(ast.Name(name), args, keywords) if name in FUNCTIONS:
                if len(args) != FUNCTIONS[name] or keywords:
                    self.refuse(f"{name} takes {FUNCTIONS[name]} plain argument(s)", column)
                first, *others = map(inner, args)
                return apply(name, exactly(first) if name == "where" else first, *others)
            case ast.Name(name) | ast.Call(ast.Name(name)):
                known = name in RESERVED or name in self.words
                self.refuse(f"{name} cannot stand here" if known else f"{name} is unknown", column)
        self.refuse("this is not part of the language", column)


def orders_of_a_sum(divisor: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """The ways to read a divisor as a constant and something else."""
    if isinstance(divisor, ast.BinOp) and isinstance(divisor.op, ast.Add):
        return [(divisor.left, divisor.right), (divisor.right, divisor.left)]
    return [(ast.Constant(0, col_offset=0), divisor)]


def truth(node: Node) -> Node:
    return node if node.op in tree.COMPARISONS else apply("!=", node, ZERO)


def both(a: Node, b: Node) -> Node:
    return exactly(apply("where", exactly(a), exactly(truth(b)), ZERO))


def either(a: Node, b: Node) -> Node:
    return exactly(apply("where", exactly(a), ONE, exactly(truth(b))))


def arithmetic(op: str, left: Node, right: Node) -> Node:
    if op in ("//", "%"):  # these jump, as a comparison does
        if right.uses(number(math.inf), tree.MINUS_INF):  # the kernels would take 0 times it
            right = apply("max", apply("min", right, number(MAX_NUMBER)), number(-MAX_NUMBER))
        node = apply(op, left, right)
        has_derivative = op == "%" and any(leaf.op == "learned" for leaf in node.leaves)
        return node if has_derivative else exactly(node)
    # a / b**c becomes a * b**-c, which saves a division.
    if op == "/" and right.op == "**" and right.args[1].op == "number":
        base, exponent = right.args
        return apply("*", left, apply("**", base, negative(exponent)))
    return apply(op, left, right)
