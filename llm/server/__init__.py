"""The HTTP server. It only passes requests on to a runner, which reads and answers them."""
