# make          builds build/libsymopt.a and build/example
# make check    runs the example, which compares several steps with the NumPy evaluator
# RUN names a tool to run it under: make check RUN=oclgrind
CFLAGS ?= -O2
STRICT := -std=c99 -Wall -Wextra -pedantic -fPIC
ifeq ($(shell uname),Darwin)
OPENCL ?= -framework OpenCL
CPPFLAGS += -DCL_SILENCE_DEPRECATION
else
OPENCL ?= -lOpenCL
endif
OBJECTS := $(patsubst %,build/symopt_%.o,batch_size borrow create decode feeds memory program step)

.PHONY: all check clean

all: build/example

check: build/example
	$(RUN) build/example

build/example: build/example.o build/libsymopt.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(OPENCL) -lm

build/libsymopt.a: $(OBJECTS)
	$(AR) rcs $@ $^

build/%.o: %.c symopt.h symopt_internal.h
	@mkdir -p build
	$(CC) $(STRICT) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

clean:
	rm -f $(OBJECTS) build/example.o build/libsymopt.a build/example
