"""Which keys each row of a step sees."""
