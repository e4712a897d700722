"""Writers of the models that tests and benchmarks run on. See README.md in this folder."""
