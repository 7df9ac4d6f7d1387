# `make test-deploy` checks deploy/ with the real programs, which it installs into .tools/.
# It needs micromamba, and apt-get unless prometheus and promtool are on the PATH.
# CRD_DIR names a folder with the CRDs of KServe, KEDA, LeaderWorkerSet and the Prometheus operator.
TOOLS := .tools
CONDA_TOOLS := kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4 etcd docker-compose bubblewrap

.PHONY: test-deploy deploy-tools

test-deploy: $(VENV)/.installed-dev deploy-tools
	CRD_DIR='$(CRD_DIR)' $(BIN)/pytest tests/deploy --timeout 1800 $(ARGS)

deploy-tools: $(TOOLS)/conda/.installed $(TOOLS)/prometheus/.installed $(TOOLS)/clients/.installed $(TOOLS)/router/.installed

$(TOOLS)/conda/.installed: deploy/deploy.mk
	@command -v micromamba >/dev/null || { echo "make test-deploy needs micromamba on the PATH"; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge $(CONDA_TOOLS)
	@touch $@

# conda-forge's prometheus has no promtool. The package is only unpacked, so it starts no service.
$(TOOLS)/prometheus/.installed:
	mkdir -p $(@D)
	command -v prometheus >/dev/null && command -v promtool >/dev/null || { cd $(@D) && \
		{ apt-get download -qq prometheus || { apt-get update -qq && apt-get download -qq prometheus; }; } && \
		{ apt-get download -qq promtool 2>/dev/null || true; } && \
		for package in *.deb; do dpkg-deb --extract $$package . && rm $$package; done; }
	@touch $@

# These clients pin versions of their own, and define the same protobuf symbols as we do. Our own client needs msgspec.
$(TOOLS)/clients/.installed: deploy/deploy.mk
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet 'tritonclient[grpc,http]==2.75.0' kserve==0.21.0 msgspec
	@touch $@

$(TOOLS)/router/.installed: deploy/deploy.mk
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet vllm-router==0.1.17
	@touch $@
