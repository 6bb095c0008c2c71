"""A group's calls inside a framework's transformations, such as `jax.jit`, `grad` and `vmap`."""
