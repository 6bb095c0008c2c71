"""The MLX plugin. MLX is imported only once the program has imported it, or names it."""

from collectives import Backend, hookimpl


@hookimpl
def collectives_framework() -> str:
    return "mlx.core"


@hookimpl
def collectives_backends() -> list[Backend]:
    from collectives_mlx.backend import MlxBackend

    return [MlxBackend()]
