# Any interpreter that has pip, pytest, JAX and a CUDA build of torch.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
# That interpreter's version, for `make gpu-wheels`.
GPU_PYTHON_VERSION ?= 3.12
GPU_WHEELS := wheelhouse/gpu
GPU_PACKAGES = $(shell grep -E '^(optree|cloudpickle|nanobind|scikit-build-core|hypothesis|pytest-timeout)==' requirements-dev.txt)
GPU_INSTALL = PYTHONPATH=$(abspath $(@D)) $(GPU_PYTHON) -m pip install --quiet --no-index --target $(@D)

.PHONY: gpu-wheels test-gpu

gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		--dest $(GPU_WHEELS) $(GPU_PACKAGES)

# It needs no network. An interpreter that lacks this package gets it in build/, and is not changed.
test-gpu:
	@command -v $(GPU_PYTHON) >/dev/null || { echo "No $(GPU_PYTHON): set GPU_PYTHON."; exit 2; }
	@if ! $(GPU_PYTHON) -m pip show --quiet collectives-dispatch 2>/dev/null; then \
		site=build/gpu/$$($(GPU_PYTHON) -c 'import sys; print(sys.implementation.cache_tag)'); \
		$(MAKE) --no-print-directory $$site/.installed || exit; \
		export PYTHONPATH="$(CURDIR):$(CURDIR)/backends:$(CURDIR)/$$site$${PYTHONPATH:+:$$PYTHONPATH}"; \
	fi; \
	$(GPU_PYTHON) -u -m tests.accelerators.run_on_gpu $(if $(filter 1,$(REHEARSE)),--rehearse)

build/gpu/%/.installed: pyproject.toml requirements-dev.txt $(NATIVE)
	@test -d $(GPU_WHEELS) || { echo "No $(GPU_WHEELS): run 'make gpu-wheels' where there is a network, and bring that folder."; exit 2; }
	rm -rf $(@D)
	$(GPU_INSTALL) --find-links $(GPU_WHEELS) $(GPU_PACKAGES)
	$(GPU_INSTALL) --no-build-isolation --no-deps .
	touch $@
