# make          builds build/libsymopt.a and build/example
# make check    runs the example, which compares several steps with the NumPy evaluator
# RUN names a tool to run it under: make check RUN=oclgrind
# Plain C kernels use the vectors that CFLAGS allows: make CFLAGS="-O2 -march=native"
SYMOPT_HOST := 0
CFLAGS ?= -O2
STRICT := -std=c99 -Wall -Wextra -pedantic -fPIC
ifeq ($(shell uname),Darwin)
OPENCL ?= -framework OpenCL
CPPFLAGS += -DCL_SILENCE_DEPRECATION
else
OPENCL ?= -lOpenCL
OPENMP ?= -fopenmp
endif
ifeq ($(SYMOPT_HOST),1)
STRICT += -ffp-contract=off -fno-math-errno -fno-strict-aliasing $(OPENMP)
LIBRARIES := $(OPENMP)
else
LIBRARIES := $(OPENCL)
endif
OBJECTS := $(patsubst %.c,build/%.o,$(wildcard symopt_*.c))

.PHONY: all check clean

all: build/example

check: build/example
	$(RUN) build/example

build/example: build/example.o build/libsymopt.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBRARIES) -lm

build/libsymopt.a: $(OBJECTS)
	rm -f $@
	$(AR) rcs $@ $^

build/%.o: %.c $(wildcard symopt*.h symopt_*.inc)
	@mkdir -p build
	$(CC) $(STRICT) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

clean:
	rm -f $(OBJECTS) build/example.o build/libsymopt.a build/example
