# The engine's own tests. Run from the top-level Makefile, or by test_native.py.
NATIVE ?= ../../_native
OUT ?= ../../build/native
SEEDS ?= 1000000
SECONDS ?= 600
# 0 lets the fuzzer choose.
SEED ?= 0
PYTHON ?= python3

FLAGS = -std=c11 -D_GNU_SOURCE -g -Wall -Wextra -Werror -I$(NATIVE) -I$(NATIVE)/include
SMALL = -DSMALL_LIMITS
ASAN = -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
TSAN = -O1 -fsanitize=thread -Wno-unknown-warning-option -Wno-tsan
CORE = $(wildcard $(NATIVE)/core/*.c $(NATIVE)/util/*.c)
RAILS = $(wildcard $(NATIVE)/rails/*.c $(NATIVE)/os/*.c)
ENGINE = $(CORE) $(RAILS) $(wildcard $(NATIVE)/engine/*.c $(NATIVE)/device/*.c $(NATIVE)/collectives/*.c $(NATIVE)/sockets/*.c $(NATIVE)/tags/*.c)
HEADERS = $(wildcard $(NATIVE)/*/*.h *.h */*.h)
BUILD = mkdir -p $(OUT) && $(CC) $(FLAGS) -o $@ $(filter %.c %.o,$^) -pthread -ldl
COMPILE = mkdir -p $(OUT) && $(CC) $(FLAGS) -o $@ $(filter %.c,$^) -r -nostdlib
FUZZERS = frames records shared_memory device_messages
PYTHON_FUZZERS = handshake connection_manager pairing

SIMULATOR = $(patsubst %.c,$(OUT)/small/%.o,$(CORE:$(NATIVE)/%=%) $(wildcard simulator/*.c))
FUZZED = $(patsubst $(NATIVE)/%.c,$(OUT)/fuzzed/%.o,$(CORE) $(RAILS))
OBJECT = mkdir -p $(@D) && $(CC) $(FLAGS) $(SMALL) -c -o $@ $<
vpath %.c $(NATIVE)
.SECONDARY:

$(OUT)/small/%.o: %.c $(HEADERS)
	$(OBJECT) -O2
$(OUT)/simulator: $(SIMULATOR)
	$(BUILD)
# PLANTED is a faulty copy of one of the core's files.
$(PLANTED:.c=): $(PLANTED) $(filter-out %/core/$(notdir $(PLANTED:.c=.o)),$(SIMULATOR))
	$(BUILD) $(SMALL) -O2 -I$(NATIVE)/core
$(OUT)/simulator-asan: $(CORE) $(wildcard simulator/*.c) $(HEADERS)
	$(BUILD) $(SMALL) $(ASAN)
$(OUT)/engine-asan.o: $(ENGINE) $(HEADERS)
	$(COMPILE) $(ASAN)
$(OUT)/engine-tsan.o: $(ENGINE) $(HEADERS)
	$(COMPILE) $(TSAN)
$(OUT)/%-asan: $(OUT)/engine-asan.o %.c
	$(BUILD) $(ASAN)
$(OUT)/%-tsan: $(OUT)/engine-tsan.o %.c
	$(BUILD) $(TSAN)
$(OUT)/arithmetic $(OUT)/arithmetic-arm64: $(NATIVE)/core/crc32c.c $(NATIVE)/core/reduce.c arithmetic.c $(HEADERS)
	$(BUILD) -O3
$(OUT)/arithmetic-arm64: CC = aarch64-linux-gnu-gcc -static
$(OUT)/stand_in: stand_in.c $(HEADERS)
	$(BUILD) -O2 -lfuse3
$(OUT)/verbs_program: verbs_program.c $(HEADERS)
	$(BUILD) -O2 -libverbs
$(OUT)/expectations: expectations.c
	$(BUILD) -O2 -libverbs
$(OUT)/cm_scenarios: cm_scenarios.c $(HEADERS)
	$(BUILD) -O2 -libverbs -lrdmacm
$(OUT)/nccl_transport: nccl_transport.c $(HEADERS)
	$(BUILD) -O2
$(OUT)/mpi_program: CC = mpicc
$(OUT)/mpi_program: mpi_program.c $(HEADERS)
	$(BUILD) -O2
$(OUT)/fuzz-%: CC = clang
$(OUT)/fuzz-device_messages: $(ENGINE) fuzz/device_messages.c $(HEADERS)
	$(BUILD) $(ASAN) -fsanitize=fuzzer
$(OUT)/fuzzed/%.o: %.c $(HEADERS)
	$(OBJECT) $(ASAN) -fsanitize=fuzzer
$(OUT)/fuzz-%: $(FUZZED) fuzz/%.c $(HEADERS)
	$(BUILD) $(SMALL) $(ASAN) -fsanitize=fuzzer

simulate: $(OUT)/simulator
	$< 0 $(SEEDS)

FUZZ_OPTIONS = -max_total_time=$(SECONDS) -timeout=20 -artifact_prefix=$(OUT)/ -seed=$(SEED) -verbosity=0 -print_funcs=0 -print_final_stats=1
fuzz: $(FUZZERS:%=fuzz-%) $(PYTHON_FUZZERS:%=fuzz-%)
$(PYTHON_FUZZERS:%=fuzz-%): fuzz-%:
	mkdir -p $(OUT) && $(PYTHON) -P fuzz/$*.py $(FUZZ_OPTIONS)
$(FUZZERS:%=fuzz-%): fuzz-%: $(OUT)/fuzz-%
	$< $(FUZZ_OPTIONS) -max_len=1024

.PHONY: simulate fuzz $(PYTHON_FUZZERS:%=fuzz-%) $(FUZZERS:%=fuzz-%)
