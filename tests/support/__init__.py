"""What the tests and benchmarks share: database servers, nodes and sample figures."""
