"""Turns a Jinja template into the tree of runner_cpp/src/jinja/README.md, which the runner runs.

A construct that the runner lacks becomes a node that names it when it is reached. So a template is
not refused for a branch that it never takes, such as one for images.
"""

from collections.abc import Iterable
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

Tree = Any  # a constant, or a list of a node's name and its parts

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">="}
_COMPARISONS |= {"in": "in", "notin": "not in"}


class _Generation(Extension):
    """transformers' tag for the assistant's words, which changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def template_tree(source: str) -> Tree:
    extensions: list[Any] = [_Generation, "jinja2.ext.loopcontrols"]
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    try:
        return _block(environment.parse(source).body)
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        return ["unsupported", f"syntax that cannot be parsed ({error})"]


def _block(body: Iterable[nodes.Node]) -> Tree:
    parts = [part for n in body for part in (n.nodes if isinstance(n, nodes.Output) else [n])]
    return _tree(parts[0]) if len(parts) == 1 else ["do", *map(_tree, parts)]


def _tree(node: nodes.Node | None, blank: Tree = None) -> Tree:
    """`blank` stands for a part that is left out, such as the input of a filter on a block."""
    match node:
        case None:
            return blank
        case nodes.For() | nodes.Macro() | nodes.With() if node.find(nodes.Macro):
            return ["unsupported", "a macro within a loop, a macro or a with block"]
        case nodes.Stmt():
            return _statement(node)
        case nodes.Const(value=value) | nodes.TemplateData(data=value):
            return value
        case nodes.Name():
            return ["name", node.name]
        case nodes.NSRef():
            return ["attribute", ["name", node.name], node.attr]
        case nodes.Getattr():
            return ["attribute", _tree(node.node), node.attr]
        case nodes.Getitem(arg=nodes.Slice() as cut):
            return ["slice", *map(_tree, (node.node, cut.start, cut.stop, cut.step))]
        case nodes.Getitem():
            return ["item", _tree(node.node), _tree(node.arg)]
        case nodes.List() | nodes.Tuple():
            return [type(node).__name__.lower(), *map(_tree, node.items)]
        case nodes.Dict():
            return [
                "dict",
                *(_tree(part) for pair in node.items for part in (pair.key, pair.value)),
            ]
        case nodes.CondExpr():
            return ["if", _tree(node.test), _tree(node.expr1), _tree(node.expr2, ["do"])]
        case nodes.Not():
            return ["not", _tree(node.node)]
        case nodes.UnaryExpr():
            return ["operate", 0, node.operator, _tree(node.node)]
        case nodes.BinExpr():
            return _chain(node.operator, [_tree(node.left), _tree(node.right)])
        case nodes.Concat():
            return _chain("~", [_tree(part) for part in node.nodes])
        case nodes.Compare():
            sides = [_tree(node.expr), *(_tree(operand.expr) for operand in node.ops)]
            symbols = [_COMPARISONS[operand.op] for operand in node.ops]
            return _chain("and", [_chain(s, sides[i : i + 2]) for i, s in enumerate(symbols)])
        case nodes.Call() | nodes.Filter() | nodes.Test():
            return _call(node, blank)
    return _unsupported(node)


def _statement(node: nodes.Stmt) -> Tree:
    match node:
        case nodes.If():
            branches = ((_tree(b.test), _block(b.body)) for b in [node, *node.elif_])
            return ["if", *(part for branch in branches for part in branch), _block(node.else_)]
        case nodes.For(recursive=True):
            return ["unsupported", "a recursive loop"]
        case nodes.For():
            head = _tree(node.target), _tree(node.iter), _tree(node.test, True)
            return ["for", *head, _block(node.body), _block(node.else_)]
        case nodes.Break() | nodes.Continue():
            return [type(node).__name__.lower()]
        case nodes.Assign():
            return ["set", _tree(node.target), _tree(node.node)]
        case nodes.AssignBlock():
            return ["set", _tree(node.target), _tree(node.filter, ["capture", _block(node.body)])]
        case nodes.FilterBlock():
            return _tree(node.filter, ["capture", _block(node.body)])
        case nodes.Scope():
            return ["scope", _block(node.body)]
        case nodes.With():
            targets, values = (["tuple", *map(_tree, part)] for part in (node.targets, node.values))
            return ["scope", ["do", ["set", targets, values], _block(node.body)]]
        case nodes.Macro():
            defaults = [None] * (len(node.args) - len(node.defaults)) + node.defaults
            pairs = ((a.name, _tree(d, ["do"])) for a, d in zip(node.args, defaults, strict=True))
            return ["macro", node.name, _block(node.body), *(part for p in pairs for part in p)]
    return _unsupported(node)


def _chain(symbol: str, operands: list[Tree]) -> Tree:
    """Operators run from left to right in one node, so that a long sum is not a deep tree."""
    first, *others = operands
    start = first if isinstance(first, list) and first[0] == "operate" else ["operate", first]
    return [*start, *(part for other in others for part in (symbol, other))]


def _call(node: nodes.Call | nodes.Filter | nodes.Test, blank: Tree) -> Tree:
    if node.dyn_args or node.dyn_kwargs:
        return ["unsupported", "a call with * or **"]
    keywords: list[Any] = node.kwargs
    named = [
        "dict",
        *(part for keyword in keywords for part in (keyword.key, _tree(keyword.value))),
    ]
    placed = [_tree(argument) for argument in node.args]
    if not isinstance(node, nodes.Call):
        return [type(node).__name__.lower(), node.name, named, _tree(node.node, blank), *placed]
    if isinstance(node.node, nodes.Getattr):
        return ["method", node.node.attr, named, _tree(node.node.node), *placed]
    return ["call", _tree(node.node), named, *placed]


def _unsupported(node: nodes.Node) -> Tree:
    return ["unsupported", f"Jinja's {type(node).__name__} on line {node.lineno}"]
