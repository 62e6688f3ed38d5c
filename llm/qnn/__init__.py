"""All that touches QNN: the libraries, the SoCs, op rules, compiling and estimates."""
