"""gpu-accounting demo: a simulated cluster, and a tour of its reports."""
