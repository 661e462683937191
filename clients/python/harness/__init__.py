"""Real servers, real workers and a proxy on loopback, for the tests and the benchmark."""
