"""From nodes to executables: specialise, rewrite, lower, compile, run."""

from samediff.compiler.options import CompilerOptions

__all__ = ["CompilerOptions"]
