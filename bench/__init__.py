"""gradd's benchmarks. Run them with ./dev bench; docs/performance.md gives the method."""
