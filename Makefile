# Each target sets up what it needs in .venv. The machine needs Python 3.11+, make and a C++ compiler.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# Without compiled bytecode, vLLM takes minutes to start.
INSTALL := $(BIN)/uv pip install --compile-bytecode --python
# tests/conftest.py groups the tests and puts the longest groups first. xdist must keep that order.
IN_TWO := --numprocesses auto --dist loadgroup --no-loadscope-reorder
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
VLLM_VERSIONS := $(shell sed -n 's/^TESTED = "\(.*\)"/\1/p' vllm_logits/plugin/compat/versions.py)
VLLM_OLDEST := $(firstword $(VLLM_VERSIONS))
VLLM_NEWEST := $(lastword $(VLLM_VERSIONS))
VLLM_BETWEEN := $(filter-out $(VLLM_OLDEST) $(VLLM_NEWEST),$(VLLM_VERSIONS))
# These tests take a few minutes, and pass through every seam that differs between releases.
VERSION_TESTS := plugin/compat/test_seams.py plugin/worker/test_generation.py plugin/worker/test_scheduling.py \
	plugin/frontend/test_failures.py plugin/core/test_new_weights.py plugin/worker/test_processed.py cpu/test_fallback.py \
	plugin/http/test_routes.py plugin/http/test_streams.py plugin/worker/test_layers.py tokens/test_chats.py
# vllm-0.34 becomes vllm==0.34.0, and vllm-newest becomes vllm.
vllm-pin = vllm$(if $(filter newest,$(1)),,==$(1)$(if $(word 3,$(subst ., ,$(1))),,.0))
# The wheel for 3.12 serves all later Pythons too. uv finds these Pythons, or downloads them.
WHEEL_PYTHONS ?= 3.11 3.12
PYENV_PATH := $(subst : ,:,$(addsuffix :,$(wildcard $(HOME)/.pyenv/versions/3.*/bin)))

.PHONY: demo test test-fast test-gpu test-wide test-versions test-dynamo test-wheel wheel lint lint-style \
	test-other-tools format bench

demo: .venv/.model
	$(BIN)/vllm-logits score $(MODEL) \
		"The capital of France is Paris, and the capital of Italy is Toronto."

# mypy runs beside the tests, which often leave a core idle as they wait for an engine.
test: lint-style
	$(BIN)/mypy & mypy=$$!; $(BIN)/pytest $(IN_TWO); tests=$$?; \
		wait $$mypy || { echo "mypy failed; see its messages above."; exit 1; }; exit $$tests

# This starts no engine or server, and takes about a minute.
test-fast: .venv/.tools
	$(BIN)/pytest $(IN_TWO) -m 'not (engine or slow or wide)'

REPORT ?= gpu-report.md
test-gpu: .venv/.tools
	cd tests && $(BIN)/python -m support.gpu_report $(abspath $(REPORT))

test-wide: wheel .venv/.tools
	TORCHDYNAMO_DISABLE=0 $(BIN)/pytest $(IN_TWO) -m wide

test-versions: $(addprefix test-vllm-,$(VLLM_VERSIONS))

# For example test-vllm-0.34, or test-vllm-newest. The override lifts our own bound on vLLM.
test-vllm-%: | $(BIN)/uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/vllm-$*
	echo '$(call vllm-pin,$*)' > .venv/vllm-$*/override.txt
	$(INSTALL) .venv/vllm-$* --override .venv/vllm-$*/override.txt --reinstall-package vllm-logits --group dev .
	$(call run-tests,vllm-$*,$(if $(filter $*,$(VLLM_BETWEEN)),$(VERSION_TESTS),.))

# For example diff-vllm-newest. It compares that release with the newest one that is tested.
diff-vllm-%: .venv/.package
	$(call fetch-vllm,$(VLLM_NEWEST))
	$(call fetch-vllm,$*)
	@$(BIN)/python tools/diff_vllm.py .venv/sources/$(VLLM_NEWEST) .venv/sources/$*

fetch-vllm = @$(BIN)/uv pip install --quiet --upgrade --no-deps --python .venv \
	--target .venv/sources/$(1) '$(call vllm-pin,$(1))'

# Dynamo's workers listen on every interface, so they get a network with only loopback. Nothing
# here needs aisimulate, whose build downloads from elsewhere.
test-dynamo: | $(BIN)/uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/dynamo
	echo 'aisimulate; sys_platform == "never"' > .venv/dynamo/override.txt
	$(INSTALL) .venv/dynamo --override .venv/dynamo/override.txt --reinstall-package vllm-logits --group dynamo .
	cd tests && unshare --map-root-user --net sh -c \
		'ip link set lo up && ../.venv/dynamo/bin/pytest $(or $(TESTS),plugin/dynamo)'

# Each of these tools gets an environment of its own, and only TransformerLens's has anything of
# ours. They run in a network with only loopback. Anserini needs Java 21, which micromamba installs.
test-other-tools: | $(BIN)/uv .venv/java
	$(call tool-env,speculators,$(BIN)/python)
	$(call tool-env,transformer-lens,$(BIN)/python) --reinstall-package vllm-logits .
	$(call tool-env,axolotl,3.12)
	$(call tool-env,anserini,3.12) --no-deps
	$(MAKE) .venv/.tools .venv/.model
	cd tests && unshare --map-root-user --net sh -c 'ip link set lo up && export HF_HUB_OFFLINE=1 && \
		../.venv/transformer-lens/bin/pytest other_tools/test_transformer_lens.py && \
		../.venv/bin/pytest other_tools --ignore other_tools/test_transformer_lens.py'

tool-env = PATH="$(PYENV_PATH)$$PATH" $(BIN)/uv venv --clear --python $(2) .venv/$(1) && \
	$(INSTALL) .venv/$(1) --group $(1)

.venv/java: | $(BIN)/uv
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge openjdk=21

# For example test-python-3.14, the Python of vLLM's image. uv finds it on PATH, or downloads it.
test-python-%: | $(BIN)/uv
	$(BIN)/uv venv --clear --python $* .venv/python-$*
	$(INSTALL) .venv/python-$* --reinstall-package vllm-logits --group dev .
	$(call run-tests,python-$*,.)

test-wheel: wheel | $(BIN)/uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/wheel
	$(INSTALL) .venv/wheel --no-index --no-deps --find-links dist --no-cache --only-binary :all: vllm-logits
	$(INSTALL) .venv/wheel --requirement pyproject.toml --group dev
	$(call run-tests,wheel,.)

# The tests run from tests/, so that the source folder does not hide the installed package.
run-tests = cd tests && ../.venv/$(1)/bin/pytest $(IN_TWO) $(or $(TESTS),$(2))

# libgomp is left out because the kernel must share the one that torch brings.
wheel: .venv/.release
	rm -rf dist build/wheels
	$(BIN)/uv build --sdist --python $(BIN)/python --no-create-gitignore
	for python in $(WHEEL_PYTHONS); do \
		PATH="$(PYENV_PATH)$$PATH" $(BIN)/uv build --wheel --python $$python --out-dir build/wheels dist/*.tar.gz || exit; \
	done
	PATH="$(BIN):$$PATH" auditwheel repair --exclude 'libgomp.so*' --wheel-dir dist build/wheels/*.whl
	$(BIN)/abi3audit --strict --summary dist/*abi3*.whl
	test -z "$$(find dist -size +5000000c)"
	cd dist && sha256sum * > SHA256SUMS

lint: lint-style
	$(BIN)/mypy

lint-style: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror csrc/*
	$(BIN)/lint-imports --no-cache --no-logo

format: .venv/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i csrc/*

bench: .venv/.tools .venv/.model
	$(BIN)/python benchmarks/host_cost.py
	$(BIN)/python benchmarks/jobs.py $(MODEL)
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/evaluation.py
	$(BIN)/python benchmarks/teacher_client.py
	$(BIN)/python benchmarks/speed.py --plot docs/speed.png
	$(BIN)/python benchmarks/views.py
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/product.py
	$(BIN)/python benchmarks/dump.py
	$(BIN)/python benchmarks/store.py
	$(BIN)/python benchmarks/ray_start.py
	$(BIN)/python benchmarks/loss.py
	$(BIN)/python benchmarks/fallback.py
	$(BIN)/python benchmarks/load.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.package: pyproject.toml CMakeLists.txt $(wildcard csrc/*) | $(BIN)/uv
	$(INSTALL) .venv --reinstall-package vllm-logits --editable .
	touch $@

# transformers downloads the model, because vLLM needs the hub to list a commit's files, which some
# mirrors cannot do.
.venv/.model: | .venv/.package
	$(BIN)/python -c 'import transformers; transformers.pipeline("text-generation", "$(MODEL)")'
	touch $@

.venv/.tools: .venv/.package
	$(INSTALL) .venv --group dev
	touch $@

.venv/.release: pyproject.toml | $(BIN)/uv
	$(INSTALL) .venv --group release
	touch $@
