"""The JAX plugin. JAX is imported only once the program has imported it, or names it."""

from collectives import Backend, Engine, hookimpl


@hookimpl
def collectives_framework() -> str:
    return "jax"


@hookimpl
def collectives_backends() -> list[Backend]:
    from collectives_jax.backend import JaxBackend

    return [JaxBackend()]


@hookimpl
def collectives_engines() -> list[Engine]:
    from collectives_jax.callback import CallbackEngine
    from collectives_jax.lax import LaxEngine

    return [LaxEngine(), CallbackEngine()]
