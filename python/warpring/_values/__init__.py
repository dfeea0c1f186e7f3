"""What the native module leaves to each framework: making arrays, viewing slots, and copying across strides."""
