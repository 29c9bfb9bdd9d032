PYTHON ?= python3
BIN := .venv/bin
ARCH := $(shell uname -m)
C_SOURCES := setup.py $(wildcard ops/opweave/kernels/c/*)
export ORT_DISABLE_TELEMETRY := 1

.PHONY: serve install test bench lint dev tools lock proto docs samples test-sanitizers test-arm64 test-image

serve: .venv/.installed  ## Serve models/. Pass flags as ARGS="--http-port 9000".
	exec $(BIN)/opweave serve models $(ARGS)

install: .venv/.installed

test: dev
	$(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)
	$(BIN)/pytest -q -n 2 --dist loadfile --on-grpcio $(ARGS) || [ $$? = 5 ]  # 5: ARGS has left no gRPC test.

test-sanitizers test-arm64: dev
	scripts/check_kernels.sh $(@:test-%=%) $(ARGS)

# Needs root and buildah. BASE=IMAGE builds on another base than the Dockerfile's.
test-image: dev
	for variant in full board; do \
		buildah build --layers --isolation chroot --format docker $(if $(BASE),--build-arg BASE=$(BASE)) \
			--build-arg VARIANT=$$variant -t localhost/opweave:$$variant . || exit; \
	done
	$(BIN)/pytest -q tests/deploy/built_image.py $(ARGS)

# Needs two idle cores, cc, and h2load (Debian's nghttp2-client). ARGS=--help lists the options.
bench: dev
	$(BIN)/python -m benchmarks.peers.serving $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: .venv/.dev-installed

# Outside programs for a few tests, which skip without them. Some come from conda-forge, through micromamba.
tools: dev .tools/tfserving/bin/python .tools/exporters/.installed .tools/kserve/bin/python .tools/clients/bin/python .tools/minio/bin/minio .tools/ocr/rapidocr_paddle .tools/deploy/bin/helm

.tools/exporters/.installed:
	$(BIN)/python -m venv .tools/exporters
	.tools/exporters/bin/pip install -q --no-compile torch==2.13.0
	$(BIN)/uv pip install -q --python .tools/exporters/bin/python onnxscript tensorflow-cpu==2.22.1 \
		'scikit-learn<1.10' skl2onnx skops
	touch $@

tools: .tools/grpcurl/bin/grpcurl .tools/grpc-js/node_modules .tools/perf/perf_analyzer

.tools/grpcurl/bin/grpcurl:
	micromamba create -y -q -p $(CURDIR)/.tools/grpcurl -c conda-forge grpcurl

.tools/grpc-js/node_modules:
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix .tools/grpc-js \
		@grpc/grpc-js@1.14.7 @grpc/proto-loader@0.8.1

# Its wheel needs a newer C library than Debian 12 has, so the tests run it on conda-forge's.
.tools/perf/perf_analyzer:
	micromamba create -y -q -p $(CURDIR)/.tools/glibc -c conda-forge sysroot_linux-$(if $(filter x86_64,$(ARCH)),64,$(ARCH))=2.39 libstdcxx
	$(BIN)/uv pip install -q --python $(BIN)/python --python-platform $(ARCH)-manylinux_2_38 --no-deps \
		--target .tools/perf perf-analyzer==2.60.0

.tools/kserve/bin/python:
	$(BIN)/uv venv -q --python $(BIN)/python .tools/kserve
	$(BIN)/uv pip install -q --python $@ kserve==0.21.0

# The stubs import TensorFlow's messages. Its CPU build is enough for that.
.tools/tfserving/bin/python:
	$(BIN)/uv venv -q --python $(BIN)/python .tools/tfserving
	$(BIN)/uv pip install -q --python $@ tensorflow-cpu==2.22.1
	$(BIN)/uv pip install -q --python $@ --no-deps tensorflow-serving-api==2.21.0

# cohere pins an older tokenizers than opweave needs.
.tools/clients/bin/python:
	$(BIN)/uv venv -q --python $(BIN)/python .tools/clients
	$(BIN)/uv pip install -q --python $@ cohere==7.4.0 openai==3.76.1 langchain-openai==1.8.11 huggingface-hub numpy pillow

.tools/ocr/rapidocr_paddle:
	$(BIN)/uv pip install -q --python $(BIN)/python --no-deps --target .tools/ocr rapidocr-paddle==1.4.5

.tools/minio/bin/minio:
	micromamba create -y -q -p $(CURDIR)/.tools/minio -c conda-forge minio-server

.tools/deploy/bin/helm:
	micromamba create -y -q -p $(CURDIR)/.tools/deploy -c conda-forge kubernetes-helm docker-compose

tools: .tools/cluster/bin/kube-apiserver

.tools/cluster/bin/kube-apiserver:
	micromamba create -y -q -p $(CURDIR)/.tools/cluster -c conda-forge kubernetes-server etcd

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: requirements.lock pyproject.toml $(C_SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -r requirements.lock
	$(BIN)/pip install -q --no-deps -e .
	touch $@

.venv/.dev-installed: requirements-dev.lock .venv/.installed
	$(BIN)/pip install -q -r requirements-dev.lock
	touch $@

LOCK := $(BIN)/uv pip compile -q --universal --python-version 3.11 --generate-hashes --no-annotate \
	--custom-compile-command "make lock" pyproject.toml

lock:
	$(LOCK) --group dev -o requirements-dev.lock
	$(LOCK) -c requirements-dev.lock -o requirements.lock
	$(LOCK) -c requirements-dev.lock --all-extras -o deploy/image/requirements.lock

PROTOC := $(BIN)/python -m grpc_tools.protoc -Iproto --include_imports

proto: dev
	$(PROTOC) --descriptor_set_out=ops/opweave/graph/onnx_subset.desc onnx_subset.proto
	$(PROTOC) --descriptor_set_out=ops/opweave/formats/graphdef/graphdef.desc graphdef.proto
	$(PROTOC) --descriptor_set_out=ops/opweave/formats/savedmodel/saved_model.desc saved_model.proto
	$(PROTOC) --descriptor_set_out=ops/opweave/kernels/strings/example.desc example.proto
	$(PROTOC) --descriptor_set_out=server/opweave_server/protocol/inference.desc \
		inference.proto health.proto reflection_v1alpha.proto tf_serving.proto
	$(PROTOC) --descriptor_set_out=ops/opweave/formats/paddle/paddle_program.desc paddle_program.proto

docs: dev
	$(BIN)/python scripts/ops_table.py > docs/reference/formats/ops.md

samples: dev
	$(BIN)/python scripts/build_digits.py
	$(BIN)/python scripts/build_digit_picture.py
	$(BIN)/python scripts/build_spots.py
