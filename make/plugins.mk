MLX_EXAMPLE := examples/collectives-mlx

test soak: .venv/.mlx-example

.venv/.mlx-example: .venv/.package $(MLX_EXAMPLE)/pyproject.toml
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable $(MLX_EXAMPLE)
	touch $@
