"""What autograd gets from the operations: gradients where they exist, and an error where they do not."""
