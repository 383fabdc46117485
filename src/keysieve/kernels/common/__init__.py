"""Host code that the back ends of every architecture share."""
