"""Writing and laying out TensorBoard pages."""
