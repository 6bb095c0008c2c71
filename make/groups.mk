HOST_KERNEL := collectives/engines/host/kernel
SANITIZED := tests/transports/sanitized.cpp $(addprefix $(HOST_KERNEL)/,transfer.cpp threads.cpp variants.cpp) \
	collectives/runtime/native/operation.cpp
SANITIZE_FLAGS := -std=c++17 -O1 -g1 -ffp-contract=off -pthread -Wall -Wextra -fno-sanitize-recover=all \
	-I$(HOST_KERNEL) -Icollectives/transports/shm/native -Icollectives/runtime/native

LOOP_VARIANTS := baseline $(if $(filter x86_64,$(shell uname -m)),avx2 avx512)
FLAGS_avx2 := -mavx2 -mf16c
FLAGS_avx512 := -mavx512f -mavx512bw -mavx512dq -mavx512vl

.PHONY: sanitize sanitize-thread sanitize-address

sanitize: sanitize-thread sanitize-address

sanitize-thread sanitize-address: sanitize-%: build/sanitize/%/driver
	timeout 300 $<

build/sanitize/%/driver: $(SANITIZED) $(NATIVE)
	mkdir -p $(@D)
	$(foreach variant,$(LOOP_VARIANTS),$(CXX) $(SANITIZE_FLAGS) -fsanitize=$* $(FLAGS_$(variant)) \
		-DVARIANT=$(variant) -c $(HOST_KERNEL)/loops.cpp -o $(@D)/$(variant).o &&) true
	$(CXX) $(SANITIZE_FLAGS) -fsanitize=$* $(SANITIZED) $(LOOP_VARIANTS:%=$(@D)/%.o) -o $@
