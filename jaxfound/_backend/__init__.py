"""Everything that depends on the execution mode: NumPy, concrete JAX arrays, or tracers."""
