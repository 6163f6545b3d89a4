# Everything is built with the release profile: guests need optimized binaries, and one profile is one build.

TARGET := $(or $(CARGO_TARGET_DIR),target)
AENV := $(TARGET)/release/aenv
VENV := $(TARGET)/venv
NODEJS := $(abspath $(TARGET))/nodejs
JS_TOOLS := PATH=$(NODEJS)/bin:$$PATH $(abspath tests/e2e/js/node_modules/.bin)
SDKS := $(VENV)/installed $(VENV)-august/installed $(NODEJS)/installed
CARGO_DENY := $(TARGET)/cargo-deny/bin/cargo-deny
QEMU := $(TARGET)/qemu/installed
test test-full test-rust test-cluster test-stock soak: export PATH := $(abspath $(TARGET))/qemu/bin:$(PATH)
short-% full-%: export PATH := $(abspath $(TARGET))/qemu/bin:$(PATH)
# The last release, whose stored data and running guests this one must take over.
RELEASED := 813d2e6
CARGO_FLAGS := --release --workspace --locked

PACKAGES := build-essential debian-archive-keyring e2fsprogs fakeroot gpg iproute2 kmod mmdebstrap nftables \
	patchelf procps python3-venv qemu-system-x86 uidmap xz-utils zstd
KERNEL_PACKAGES := bc bison flex libelf-dev
TEST_PACKAGES := curl apache2-utils busybox-static docker-registry etcd-client etcd-server git jq musl openssl shellcheck skopeo umoci
FULL_TEST_PACKAGES := $(KERNEL_PACKAGES) chromium netavark openssh-client systemd
SCRIPTS := .ci/run tests/fuzz/run resources/install-packages resources/node/init tests/cargo-runner tests/in-node tests/in-pairs \
	tests/support/s3/install tests/support/s3/serve tests/e2e/js/install resources/kernel/build tests/e2e/docker-archive tests/e2e/systemd-root \
	tests/install/from-git tests/install/debian-host tests/e2e/install-harness resources/dist/build \
	resources/dist/install.sh examples/harbor/run
SCRIPTS += resources/recipes/compose/aenv-compose $(addprefix examples/compose/,make-images serve-images start-postgres)
SCRIPTS += resources/recipes/desktop/startxfce4 tests/e2e/recipe-images examples/demo tests/install/stock-host tests/support/qemu/install
SCRIPTS += $(wildcard orchestrator/build/src/run/*.sh orchestrator/sandbox/src/*.sh)
TYPED_PYTHON := $(wildcard tests/bench/src/*/*.py examples/*.py resources/recipes/*/*.py) $(wildcard tests/check_*.py)
TYPED_PYTHON += $(wildcard orchestrator/python/aenv/*.py orchestrator/python/aenv/*/*.py)
TYPED_PYTHON += examples/compose/transactions.py examples/compose/project/web/shop.py
SOFTWARE_TASK := examples/software-task/cachetools-5.5.2.tar.gz
HARNESSES := $(patsubst tests/e2e/harnesses/%.txt,$(TARGET)/harnesses/%/installed,$(wildcard tests/e2e/harnesses/*.txt))
FUZZ_SECONDS ?= 600

# The Python tests run in parts, two at a time, each with a node of its own. A part names files of tests/e2e, and `rest` is all
# that no part names. The longest go first. The cluster's tests have two nodes, so no other runs beside them.
SHORT_PARTS := rest checkpoints+jail+lifecycle+model+network+openapi+operated+power+restart+safety+sdks+streaming
FULL_PARTS := rest compose crash+repository+upgrade docker_api+dockerfiles+guides+images+images_by_name harnesses \
	desktop+code_interpreter console+examples+generated $(filter-out rest,$(SHORT_PARTS))
files-of = $(patsubst %,tests/e2e/test_%.py,$(subst +, ,$(1)))
tests-of = $(if $(filter rest,$(1)),$(addprefix --ignore=,$(call files-of,cluster $(filter-out rest,$(2)))),$(call files-of,$(1)))
PYTEST := $(VENV)/bin/pytest -p no:cacheprovider
# Makes the first argument's targets, and then the second's: the cluster's, and what needs no node.
run-parts = tests/in-pairs $(TARGET)/test-logs $(1); paired=$$?; tests/in-pairs $(TARGET)/test-logs/cluster $(2) && [ $$paired = 0 ]

.PHONY: s3-server bench build check compiled demo deploy-tools dist docs downloaded fuzz kernel lint packages soak test \
	test-cluster test-full test-packages test-rust test-stock
.NOTPARALLEL:

build: packages
	cargo build $(CARGO_FLAGS)

demo: build $(VENV)/installed
	@examples/demo $(AENV) $(VENV)/bin/python

dist: build
	resources/dist/build $(TARGET)/release $(TARGET)/dist

# The pages of the reference that come from the API's description and from --help.
docs: packages
	UPDATE_EXPECT=1 cargo test $(CARGO_FLAGS) the_reference_is_up_to_date

# For example: make bench BENCH='--firecracker /usr/local/bin/firecracker start-warm'
bench: build s3-server $(SOFTWARE_TASK)
	@resources/install-packages curl nginx-light openssl
	$(TARGET)/release/aenv-bench $(BENCH)

# For example: make fuzz FUZZ='tar ext4' FUZZ_SECONDS=60
fuzz: test-packages
	tests/fuzz/run $(TARGET)/fuzz $(FUZZ_SECONDS) $(FUZZ)

# KERNEL_SOURCE=DIR builds another tree than Debian's; PVM=1 adds what a PVM guest needs.
kernel: packages
	@resources/install-packages $(KERNEL_PACKAGES)
	resources/kernel/build $(TARGET)/kernel$(if $(PVM),-pvm resources/kernel/pvm.config)

# All that needs no emulated node.
check: lint build s3-server
	AENV_NATIVE_ONLY=1 cargo test $(CARGO_FLAGS) --no-fail-fast
	$(VENV)/bin/pytest --native -m 'not full'

test: lint test-rust $(SDKS)
	$(call run-parts,$(SHORT_PARTS:%=short-%),short-cluster)

short-%:
	$(PYTEST) -m 'not full' $(call tests-of,$*,$(SHORT_PARTS))

full-%:
	$(PYTEST) --no-stock -m 'not soak' $(call tests-of,$*,$(FULL_PARTS))

test-full: test-packages $(SDKS)
	@resources/install-packages $(FULL_TEST_PACKAGES)
	tests/in-pairs $(TARGET)/build-logs compiled downloaded
	$(call run-parts,full-stock $(FULL_PARTS:%=full-%) test-rust,full-cluster full-rewinds)

compiled: lint dist kernel $(TARGET)/released/bin/aenv
	cargo test $(CARGO_FLAGS) --no-run
	tests/install/from-git $(TARGET)/release $(TARGET)/from-git
	tests/install/debian-host $(TARGET)/dist/aenv-amd64.deb $(TARGET)/debian-host.tar

downloaded: deploy-tools s3-server $(QEMU) $(HARNESSES) $(SOFTWARE_TASK)
downloaded: $(addprefix $(TARGET)/,buildah/bin/buildah compose-images docker-cli/docker guest-wheels/downloaded recipe-images systemd.tar)

full-rewinds:
	AENV_REWIND_SEQUENCES=2000 nice cargo test $(CARGO_FLAGS) --test native rewound_guests_agree

test-stock: dist $(SDKS) $(QEMU) full-stock
full-stock: | test-packages
	@resources/install-packages openssh-client
	[ -d $(TARGET)/stock-host ] || tests/install/stock-host $(TARGET)/dist/aenv-amd64.deb $(TARGET)/stock-host
	$(PYTEST) --stock tests/e2e

test-cluster: build s3-server $(QEMU) $(VENV)/installed
	@resources/install-packages chromium
	$(MAKE) full-cluster

soak: build $(QEMU) $(VENV)/installed
	cargo test $(CARGO_FLAGS) --test native -- --ignored --nocapture --test-threads 1 soak
	$(VENV)/bin/pytest --capture no tests/e2e/test_soak.py

test-rust: build s3-server $(QEMU)
	cargo test $(CARGO_FLAGS) --no-fail-fast

lint: test-packages $(CARGO_DENY) $(VENV)/installed $(NODEJS)/installed
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets --features aenv-fuzz-kit/driver -- --deny warnings
	$(VENV)/bin/python tests/check_dependencies.py
	$(VENV)/bin/python tests/check_imports.py
	$(CARGO_DENY) --locked check --hide-inclusion-graph bans licenses sources
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(if $(TYPED_PYTHON),$(VENV)/bin/mypy $(TYPED_PYTHON))
	cd tests/e2e/js && $(JS_TOOLS)/eslint --max-warnings 0
	cd orchestrator/console && $(JS_TOOLS)/eslint --config ../../tests/e2e/js/eslint.config.js --max-warnings 0 web
	cd orchestrator/console && npm ci --loglevel error
	$(JS_TOOLS)/tsc --project orchestrator/console
	shellcheck $(SCRIPTS)

packages:
	@resources/install-packages $(PACKAGES)
	@command -v npm >/dev/null || resources/install-packages npm

test-packages: packages
	@resources/install-packages $(TEST_PACKAGES)

s3-server: $(TARGET)/s3/installed

deploy-tools: $(TARGET)/deploy-tools/bin/kubectl

$(TARGET)/deploy-tools/bin/kubectl:
	micromamba create --yes --quiet --prefix $(abspath $(TARGET))/deploy-tools --override-channels --channel conda-forge \
		actionlint docker-compose kubernetes-client kubernetes-server

# Debian's buildah does not know here-documents. This one wants Debian's netavark, though the tests set up no network.
$(TARGET)/buildah/bin/buildah:
	micromamba create --yes --quiet --prefix $(abspath $(TARGET))/buildah --override-channels --channel conda-forge \
		buildah=1.43

# conda-forge's build saves compiling it.
$(CARGO_DENY):
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath $(TARGET))/cargo-deny --override-channels --channel conda-forge \
			cargo-deny=0.19; \
	else cargo install --locked --debug --root $(TARGET)/cargo-deny cargo-deny@0.19.0; fi

$(TARGET)/released/bin/aenv: | build
	tests/install/from-git $(TARGET)/release $(TARGET)/released --locked --rev $(RELEASED)
	$@ debug images --node >/dev/null

$(TARGET)/harnesses/%/installed: tests/e2e/harnesses/%.txt tests/e2e/install-harness
	tests/e2e/install-harness $< $(abspath $(@D))
	touch $@

# For the Python of `base`.
$(TARGET)/guest-wheels/downloaded: tests/e2e/requirements-guest.txt | $(VENV)/installed
	$(VENV)/bin/pip download --quiet --disable-pip-version-check --requirement $< --dest $(@D) --only-binary :all: \
		--python-version 3.11 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64
	touch $@

$(QEMU): tests/support/qemu/install | packages
	$< $(abspath $(@D))
	touch $@

$(TARGET)/s3/installed: tests/support/s3/install | test-packages
	$< $(abspath $(@D))
	touch $@

$(VENV)/installed: tests/requirements.txt orchestrator/python/pyproject.toml | packages
	python3 -m venv --clear $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $< --editable orchestrator/python
	touch $@

$(VENV)-august/installed: tests/e2e/requirements-august.txt | packages
	python3 -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

$(NODEJS)/installed: tests/e2e/js/package.json tests/e2e/js/install
	tests/e2e/js/install $(NODEJS)
	touch $@

$(TARGET)/systemd.tar: tests/e2e/systemd-root | packages
	$< $@

$(SOFTWARE_TASK): examples/software-task/requirements.txt | $(VENV)/installed
	$(VENV)/bin/pip download --quiet --disable-pip-version-check --requirement $< --dest $(@D)
	touch $@

$(TARGET)/docker.tar: tests/e2e/docker-archive | packages
	$< $@

$(TARGET)/docker-cli/docker: $(TARGET)/docker.tar
	mkdir -p $(@D)
	tar -xmf $< -C $(@D) --strip-components 2 usr/bin/docker

$(TARGET)/compose-images: examples/compose/make-images examples/compose/start-postgres | test-packages
	rm -rf $@
	$< $@

$(TARGET)/recipe-images: tests/e2e/recipe-images $(wildcard resources/recipes/*/*.txt) | test-packages $(VENV)/installed
	rm -rf $@
	$< $@ $(VENV)/bin/pip
