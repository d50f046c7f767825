"""Compiles a copy of a method in which some calls go through a function of ours.

A torch function mode does the same for any code, but takes every tensor operation through Python,
and can't know what becomes of a result.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

_THROUGH = "_torchconv_through"  # a further parameter of the copy


def redirected(
    method: FunctionType, endings: tuple[str, ...], through: Callable[..., Any]
) -> FunctionType | None:
    """In it `f(...)` is `through(self, after, f, ...)` wherever the name of `f` has such an ending.

    If all that is left of the method is to hand the result to `self.a`, that one's to `self.b` and
    so on, and to return the last, then `after` has those names, and `through` has to call them.
    Gives None if the method has no such call, or its file doesn't compile to its code.
    """
    code = method.__code__
    try:
        source = "".join(linecache.getlines(code.co_filename, method.__globals__))
        tree = ast.parse(source, code.co_filename)
        is_its_source = _compiled(tree, code) == code
    except (SyntaxError, ValueError):
        return None
    definition = next(_definitions(tree, code), None)
    if not (is_its_source and definition and _keeps_self(definition, code)):
        return None
    calls = [
        node
        for statement in definition.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Call) and _name(node.func).endswith(endings)
    ]
    if not calls:
        return None

    start, last, after = _tail(definition.body, code)
    if last in calls:
        definition.body[start:] = [ast.copy_location(ast.Return(last), last)]
    for call in calls:
        names: Any = after if call is last else ()
        call.args[:0] = [ast.Name(code.co_varnames[0], ast.Load()), ast.Constant(names), call.func]
        call.func = ast.Name(_THROUGH, ast.Load())
    definition.args.kwonlyargs.append(ast.arg(_THROUGH))
    definition.args.kw_defaults.append(None)
    changed = _compiled(ast.fix_missing_locations(tree), code)
    if changed is None or changed.co_freevars != code.co_freevars:
        return None
    copy = FunctionType(changed, method.__globals__, None, method.__defaults__, method.__closure__)
    copy.__kwdefaults__ = {**(method.__kwdefaults__ or {}), _THROUGH: through}
    return copy


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, and not run, as a function's code depends on its context."""
    found = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in found:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None


def _definitions(tree: ast.Module, code: CodeType) -> Iterator[ast.FunctionDef]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if (node.name, line) == (code.co_name, code.co_firstlineno):
                yield node


def _keeps_self(definition: ast.FunctionDef, code: CodeType) -> bool:
    """Whether its first parameter's name means that parameter everywhere in it."""
    if not code.co_argcount:
        return False
    own = code.co_varnames[0]
    # A parameter, an import, a handler or a pattern that binds it holds the name as plain text.
    mentions = [
        node
        for node in ast.walk(definition)
        if any(value in (own, [own]) for _, value in ast.iter_fields(node))
        and not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    ]
    return len(mentions) == 1


def _tail(body: list[ast.stmt], code: CodeType) -> tuple[int, Any, tuple[str, ...]]:
    """Follows the returned value back through calls of `self`'s attributes, and local variables.

    Gives the statement at which that ends, the expression there, and the attributes in order.
    """
    at = len(body) - 1
    after: list[str] = []
    value = end.value if isinstance(end := body[at], ast.Return) else None
    private = set(code.co_varnames) - set(code.co_cellvars)
    while True:
        match value, body[at - 1] if at else None:
            case ast.Call(ast.Attribute(ast.Name(owner), name), [argument], []), _ if (
                owner == code.co_varnames[0] and not name.startswith("__")
            ):
                value = argument
                after.insert(0, name)
            case ast.Name(name), ast.Assign([ast.Name(target)], assigned) if (
                name == target and name in private
            ):
                value, at = assigned, at - 1
            case _:
                return at, value, tuple(after)


def _name(callee: ast.expr) -> str:
    return getattr(callee, "attr", None) or getattr(callee, "id", "")
