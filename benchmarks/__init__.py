"""The benchmarks that `make bench` runs, which compare vqaflow's speed with that of other implementations."""
