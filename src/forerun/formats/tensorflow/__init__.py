"""Read TensorFlow models without TensorFlow."""
