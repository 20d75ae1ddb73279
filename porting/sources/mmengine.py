"""MMEngine saves a run's config as Python text. It is parsed, and never run."""

import ast
from typing import Any

from porting.errors import BadInput


def _value(node: ast.expr) -> Any:
    """Anything but a literal or a `dict(...)` stays text."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]):
            return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
        case ast.List() | ast.Tuple():
            return [_value(item) for item in node.elts]
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)


def model_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """The config's `model`, if MMEngine saved this."""
    meta = saved.get("meta")
    if not (isinstance(meta, dict) and "mmengine_version" in meta and isinstance(meta.get("cfg"), str)):
        return {}
    try:
        statements = ast.parse(meta["cfg"]).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadInput("The run's config in meta['cfg'] is no Python text. Copy the checkpoint again.") from error
    for statement in reversed(statements):
        match statement:
            case ast.Assign(targets=[ast.Name(id="model")]):
                return {"model": _value(statement.value)}
    return {}
