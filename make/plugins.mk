MLX_EXAMPLE := examples/collectives-mlx
# Any interpreter that has this package, its development requirements and a CUDA build of torch.
GPU_PYTHON ?= $(BIN)/python

.PHONY: test-gpu

test: .venv/.mlx-example

.venv/.mlx-example: .venv/.package $(MLX_EXAMPLE)/pyproject.toml
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable $(MLX_EXAMPLE)
	touch $@

# It installs nothing, so that it needs no network.
test-gpu:
	@command -v $(GPU_PYTHON) >/dev/null || { echo "No $(GPU_PYTHON): run 'make install' first, or set GPU_PYTHON."; exit 2; }
	$(GPU_PYTHON) -m tests.accelerators.run_on_gpu
