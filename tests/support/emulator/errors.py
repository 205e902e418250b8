class CompileError(RuntimeError):
    """Metal would refuse this source. MLX raises a `RuntimeError` for that too."""


class KernelFault(RuntimeError):
    """The kernel did something whose result a GPU leaves undefined."""
