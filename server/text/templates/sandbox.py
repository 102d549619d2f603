"""Jinja's sandbox, which keeps a template from Python's insides, with limits on time and memory as well.

Each turn of a loop and each operation looks at the clock. Each value that is made is counted, so no single
operation has more than a bounded amount of work to do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError, TemplateSyntaxError
from jinja2.ext import Extension
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from .allowance import Allowance
from .growth import FILTERS, METHODS, OPERATORS, TESTS, Bound

# Unset while a template compiles, so Jinja's folding of constants fails, and leaves the work to be counted.
allowance: ContextVar[Allowance] = ContextVar("allowance")
MAX_ARGUMENTS = 256
_DATA = (str, int, float, list, tuple, dict, set, type)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(OPERATORS)

    def __init__(
        self, filters: Mapping[str, Callable[..., Any]], extensions: Sequence[type[Extension]]
    ) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=_printed, optimized=False
        )
        known: dict[str, Any] = {**self.filters, **filters}
        self.filters = {name: _counted(known[name], bound) for name, bound in FILTERS.items()}
        self.filters.update({"<admit>": _admit, "<sliced>": _sliced, "<tick>": _tick, "<printed>": _printed})
        tests: dict[str, Any] = self.tests
        self.tests = {name: _counted(test, TESTS.get(name)) for name, test in tests.items()}
        del self.globals["lipsum"], self.globals["cycler"]
        self.globals["namespace"] = _Namespace

    def load(self, tree: nodes.Template) -> Template:
        return self.from_string(_Counting().visit(tree).set_environment(self))

    @staticmethod
    def concat(texts: Iterable[str]) -> str:
        """Jinja joins the output with this, and that of each macro and block."""
        return allowance.get().join(texts)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _run(self.binop_table[operator], OPERATORS[operator], (left, right), {})

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _check_count(arguments, named)
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `format`
        if isinstance(owner := getattr(method, "__self__", None), _DATA):
            if method.__name__ not in METHODS:
                raise SecurityError(f"the method {method.__name__} is not available to chat templates")
            if bound := METHODS[method.__name__]:
                arguments = _listed(arguments)
                own = {
                    name: value for name, value in named.items() if name not in ("_loop_vars", "_block_vars")
                }
                allowance.get().require(bound(owner, *arguments, **own))
        allowance.get().tick()
        return _admit(super().call(context, function, *arguments, **named))


class _Namespace(Namespace):
    def __init__(self, /, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        _sliced(self._Namespace__attrs)  # a new dictionary, of values that were counted before

    def __repr__(self) -> str:
        return "<Namespace>"  # its contents have been counted only one by one


class _Counting(NodeTransformer):
    """Adds filters of ours to what has no hook in Jinja."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.EvalContextModifier():
                raise TemplateSyntaxError("autoescape is not available to chat templates", node.lineno)
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_through("<tick>", nodes.Const(0)), lineno=node.lineno))
                node.test = node.test and _through("<tick>", node.test)
            case nodes.Concat():
                node.nodes = [_through("<printed>", part) for part in node.nodes]
                return _through("<admit>", _balanced(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _through("<admit>", node)
            case nodes.Name(name="varargs" | "kwargs", ctx="load"):
                return _through("<admit>", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("<sliced>", node)
            case nodes.Compare():
                for operand in node.ops:
                    operand.expr = _through("<tick>", operand.expr)
            case nodes.Getitem():
                node.arg = node.arg if isinstance(node.arg, nodes.Const) else _through("<tick>", node.arg)
        return node


def _through(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _balanced(parts: list[nodes.Expr]) -> nodes.Expr:
    """`a ~ b ~ c ...` a few at a time, since each is a copy of all its parts before it can be counted."""
    if len(parts) > 4:
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        parts = [_through("<admit>", _balanced(half)) for half in halves]
    return nodes.Concat(parts, lineno=parts[0].lineno)


def _counted(function: Callable[..., Any], bound: Bound | None) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes its context or environment first

    @wraps(function)
    def counted(*arguments: Any, **named: Any) -> Any:
        return _run(function, bound, arguments, named, skipped)

    return counted


def _run(
    function: Callable[..., Any],
    bound: Bound | None,
    arguments: tuple[Any, ...],
    named: dict[str, Any],
    skipped: int = 0,
) -> Any:
    budget = allowance.get()
    _check_count(arguments, named)
    if bound:
        arguments = _listed(arguments)
        budget.require(bound(*arguments[skipped:], **named))
    result = function(*arguments, **named)
    return budget.each(result) if _is_lazy(result) else budget.admit(result)


def _check_count(arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    """`*` and `**` copy what they spread."""
    if len(arguments) + len(named) > MAX_ARGUMENTS:
        raise SecurityError(f"it makes a call with over {MAX_ARGUMENTS} arguments")


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A bound needs lengths."""
    return tuple(list(each) if _is_lazy(each) else each for each in arguments)


def _is_lazy(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, LoopContext)


def _admit(value: Any) -> Any:
    return allowance.get().admit(value)


def _sliced(value: Any) -> Any:
    return allowance.get().admit(value, sliced=True)


def _tick(value: Any) -> Any:
    allowance.get().tick()
    return value


@pass_context
def _printed(_: Context, value: Any) -> str:
    return value if type(value) is str else allowance.get().admit(str(value))
