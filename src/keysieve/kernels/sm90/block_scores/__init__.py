"""Block scoring on Hopper."""
