"""Reference nets, baselines and benchmarks, built on the public API."""
