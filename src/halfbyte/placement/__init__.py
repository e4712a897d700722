"""Where a model lives: the hardware as plain data, and a pure function from it to a plan."""
