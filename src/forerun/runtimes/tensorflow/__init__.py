"""TensorFlow on the CPU."""
