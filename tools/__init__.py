"""What a person runs: the command line, benchmarks and checks."""
