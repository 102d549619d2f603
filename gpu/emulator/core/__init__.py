"""The C++ sources of the interpreter. Start reading at program.h, then schedule.h."""
