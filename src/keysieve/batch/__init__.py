"""Which keys each row may see, on the host and on the device."""

from keysieve.batch.host import Batch

__all__ = ["Batch"]
