"""Jinja's sandbox, which denies a template Python's internals, with limits that stop a runaway one.

Every loop iteration and call checks the deadline, `*` and `**` check the size of their result first, and the
output is capped. Other operations are not metered, so a template that is written to exhaust memory can do so.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .budget import RenderBudget, size_of

MAX_INTEGER_BITS = 1024
_CHECK_TIME = "<check time>"  # a filter's name that no template can spell

current_budget: ContextVar[RenderBudget] = ContextVar("current_budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def __init__(self, extensions: Sequence[type[Extension]]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters[_CHECK_TIME] = _check_time

    def load(self, tree: nodes.Template) -> Template:
        """Jinja has no hook in loops, so the check is added to each one's body and to its `if` clause."""
        for loop in list(tree.find_all(nodes.For)):
            loop.body.insert(0, nodes.ExprStmt(_timed(nodes.Const(0)), lineno=loop.lineno))
            loop.test = loop.test and _timed(loop.test)
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    @staticmethod
    def concat(texts: Iterable[str]) -> str:
        """Jinja joins the output with this, and that of each macro and block."""
        return current_budget.get().join(texts)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        """Macros and recursive loops are called through this too."""
        current_budget.get().check_time()
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            log2 = max(left.bit_length() - 1, 0)
            if (log2 * right if operator == "**" else log2 + right.bit_length()) > MAX_INTEGER_BITS:
                raise SecurityError(f"it makes a number of over {MAX_INTEGER_BITS} bits")
        budget = current_budget.get()
        for items, count in ((left, right), (right, left)):
            if isinstance(items, Sequence) and isinstance(count, int):
                size = len(items) if isinstance(items, str | bytes) else size_of(items, budget.max_size)
                budget.check_size(count * size)
        return super().call_binop(context, operator, left, right)


def _timed(node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, _CHECK_TIME, [], [], None, None, lineno=node.lineno)


@pass_context  # so that Jinja does not fold it as a constant
def _check_time(_: Context, value: Any) -> Any:
    current_budget.get().check_time()
    return value
