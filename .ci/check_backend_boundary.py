"""Fail if code outside `jaxfound/_backend` tests the execution mode.

Such code calls a `Backend` method, or registers an implementation for a backend class.
"""

import ast
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "jaxfound"
MODE_QUERIES = {"is_traced", "Tracer", "default_backend", "get_accelerator", "platform"}
NAMESPACES = {"np", "jnp", "numpy", "jax.numpy"}
ARRAY_TYPES = {"jax.Array", "jnp.ndarray", "np.ndarray", "HostDataset", "DeviceDataset"}


def find_violations(source, is_kernel_package=False):
    """Yield the line number and the text of each test of the execution mode."""
    # Validation may skip tracers, but numerical kernels may not ask.
    forbidden = MODE_QUERIES | ({"if_concrete"} if is_kernel_package else set())
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in forbidden:
                yield node.lineno, ast.unparse(node)
            case ast.Compare(left=left, comparators=others) if any(
                is_mode_name(ast.unparse(side), NAMESPACES | ARRAY_TYPES)
                for side in (left, *others)
            ):
                yield node.lineno, ast.unparse(node)
            case ast.Call(func=ast.Name(id="isinstance"), args=[_, types]) if any(
                is_mode_name(ast.unparse(part), ARRAY_TYPES) for part in ast.walk(types)
            ):
                yield node.lineno, ast.unparse(node)


def is_mode_name(name, names):
    return name in names or name.endswith("Backend") or name in ("NUMPY", "STAGED")


if __name__ == "__main__":
    violations = [
        f"{path.relative_to(PACKAGE.parent)}:{line}: tests the execution mode: {text}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if "_backend" not in path.parts
        for line, text in find_violations(path.read_text("utf-8"), "_linalg" in path.parts)
    ]
    sys.exit("\n".join(violations) or None)
